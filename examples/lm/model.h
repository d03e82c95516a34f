/* A byte-level language model: the embeddings of the last few bytes go through three dense layers
 * to give the odds of the next. Its weights and gradients live in the engine, and the embedding and
 * each layer are a unit. */
#ifndef EXAMPLES_LM_MODEL_H_
#define EXAMPLES_LM_MODEL_H_

#include <shardwise/shardwise.h>

enum {
  kVocabulary = 256,
  kContext = 16,
  kEmbedding = 24,
  kHidden = 512,
  kLayers = 3,
  kBatch = 128,
  /* The embedding, then the matrix and the bias of each layer. */
  kParams = 1 + 2 * kLayers
};

/* A context, and the byte that follows it. */
typedef struct Example {
  unsigned char context[kContext];
  unsigned char next;
} Example;

typedef struct Model {
  sw_engine* engine;
  sw_dtype dtype;
  size_t counts[kParams];
  size_t param_count;
  /* BLAS takes fp32, so 16-bit weights and gradients pass through these. A list wraps each. */
  float* wide_weights[kParams];
  float* wide_grads[kParams];
  sw_tensor_list* wide_lists[kParams];
  /* The input of each layer and the output of the last, and their gradients. */
  float values[kLayers + 1][kBatch * kHidden];
  float grads[kLayers + 1][kBatch * kHidden];
} Model;

/* Exits with the library's message unless `status` is SW_OK. */
void check(sw_status status);

/* Uniform in [0, 1). */
float random_fraction(void);

/* Matrices are in the options' group 0, and biases in group 1. */
void model_create(Model* model, sw_comm* comm, sw_dtype dtype, const sw_engine_options* options);
void model_destroy(Model* model);

/* Both passes are collective.
 * Returns, for each of at most kBatch examples, the probability of each next byte. */
const float* model_forward(Model* model, const Example* examples, int count);

/* After a forward pass on kBatch examples, gives the engine the gradient of their mean loss, and
 * returns that loss. */
float model_backward(Model* model, const Example* examples);

#endif /* EXAMPLES_LM_MODEL_H_ */
