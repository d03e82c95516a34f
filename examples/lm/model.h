/* A byte-level language model: the embeddings of the last few bytes go through three dense layers
 * to give the odds of the next. Its weights and gradients live in the engine, and the embedding and
 * each layer are a unit. */
#ifndef EXAMPLES_LM_MODEL_H_
#define EXAMPLES_LM_MODEL_H_

#include "ops.h"

enum {
  kHidden = 512,
  kLayers = 3,
  kMaxBatch = 128,
  /* The embedding, then the matrix and the bias of each layer. */
  kParams = 1 + 2 * kLayers
};

/* Its arrays are on the device. */
typedef struct Model {
  sw_engine* engine;
  sw_dtype dtype;
  size_t counts[kParams];
  size_t param_count;
  /* The arithmetic is in fp32, so 16-bit weights and gradients pass through these. A list wraps
   * each. */
  float* wide_weights[kParams];
  float* wide_grads[kParams];
  sw_tensor_list* wide_lists[kParams];
  /* The batch of the latest forward pass. */
  Example* examples;
  int rows;
  /* The input of each layer and the output of the last, and their gradients. */
  float* values[kLayers + 1];
  float* grads[kLayers + 1];
  /* The sum of the losses of the backward passes since it was zeroed. */
  float* loss;
} Model;

/* Exits with the library's message unless `status` is SW_OK. */
void check(sw_status status);

/* Uniform in [0, 1). */
float random_fraction(void);

/* Matrices are in the options' group 0, and biases in group 1. */
void model_create(Model* model, sw_comm* comm, sw_dtype dtype, const sw_engine_options* options);
void model_destroy(Model* model);

/* Both passes are collective.
 * Returns on the device, for each of at most kMaxBatch examples, the probability of each byte. */
const float* model_forward(Model* model, const Example* examples, int count);

/* Gives the engine the gradient of the mean loss of that batch, and adds the loss to `loss`. */
void model_backward(Model* model);

#endif /* EXAMPLES_LM_MODEL_H_ */
