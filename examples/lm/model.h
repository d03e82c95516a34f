/* A byte-level language model: the embeddings of the last few bytes go through three dense layers
 * to give the odds of the next. Its weights and gradients live in the engine. */
#ifndef EXAMPLES_LM_MODEL_H_
#define EXAMPLES_LM_MODEL_H_

#include <shardwise/shardwise.h>

enum {
  kVocabulary = 256,
  kContext = 16,
  kEmbedding = 24,
  kHidden = 512,
  kLayers = 3,
  kBatch = 128
};

/* A context, and the byte that follows it. */
typedef struct Example {
  unsigned char context[kContext];
  unsigned char next;
} Example;

typedef struct Model {
  sw_engine* engine;
  size_t param_count;
  /* The input of each layer and the output of the last, and their gradients. */
  float values[kLayers + 1][kBatch * kHidden];
  float grads[kLayers + 1][kBatch * kHidden];
} Model;

/* Exits with the library's message unless `status` is SW_OK. */
void check(sw_status status);

/* Uniform in [0, 1). */
float random_fraction(void);

/* Matrices are in the options' group 0, and biases in group 1. */
void model_create(Model* model, sw_comm* comm, const sw_engine_options* options);

/* Returns, for each of at most kBatch examples, the probability of each next byte. */
const float* model_forward(Model* model, const Example* examples, int count);

/* After a forward pass on kBatch examples, gives the engine the gradient of their mean loss, and
 * returns that loss. */
float model_backward(Model* model, const Example* examples);

#endif /* EXAMPLES_LM_MODEL_H_ */
