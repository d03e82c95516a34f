#include "model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static size_t unit_of(size_t param) { return (param + 1) / 2; }
static size_t matrix_of(int layer) { return 1 + 2 * (size_t)layer; }
static size_t bias_of(int layer) { return 2 + 2 * (size_t)layer; }

static const int kWidths[kLayers + 1] = {kContext * kEmbedding, kHidden, kHidden, kVocabulary};

void check(sw_status status) {
  if (status == SW_OK) return;
  fprintf(stderr, "train_lm: %s\n", sw_last_error());
  exit(1);
}

float random_fraction(void) { return (float)(lrand48() >> 7) / (1 << 24); }

static float* allocate(size_t count) { return ops_allocate(count * sizeof(float)); }

/* One tensor at a time, so that no rank ever holds the whole model. */
static void initialize(Model* model, size_t param, size_t count, float scale) {
  float* values = malloc(count * sizeof *values);
  if (values == NULL) abort();
  for (size_t i = 0; i < count; ++i) values[i] = scale * (2 * random_fraction() - 1);
  check(sw_engine_set_tensor(model->engine, param, "master", values, count * sizeof *values, 0,
                             NULL));
  free(values);
}

static void make_wide(Model* model, size_t param, size_t count) {
  const sw_tensor tensor = {model->wide_weights[param] = allocate(count), count, SW_F32, 0};
  model->wide_grads[param] = allocate(count);
  sw_context_options options = SW_CONTEXT_OPTIONS_INIT;
  options.device = ops_device();
  sw_context* context = NULL;
  check(sw_context_create(&options, &context));
  check(sw_tensor_list_create(context, &tensor, 1, sizeof tensor, 1, &model->wide_lists[param]));
  sw_context_destroy(context);
}

void model_create(Model* model, sw_comm* comm, sw_dtype dtype, const sw_engine_options* options) {
  static const char* const kNames[kParams] = {"embedding", "w1", "b1", "w2", "b2", "w3", "b3"};
  int64_t shapes[kParams][2] = {{kVocabulary, kEmbedding}};
  for (int layer = 0; layer < kLayers; ++layer) {
    shapes[matrix_of(layer)][0] = kWidths[layer];
    shapes[matrix_of(layer)][1] = shapes[bias_of(layer)][0] = kWidths[layer + 1];
  }
  sw_param params[kParams];
  for (size_t i = 0; i < kParams; ++i) {
    const int is_bias = shapes[i][1] == 0;
    params[i] = (sw_param){.name = kNames[i],
                           .dtype = dtype,
                           .ndim = is_bias ? 1 : 2,
                           .shape = shapes[i],
                           .group = is_bias ? 1 : 0,
                           .unit = unit_of(i)};
  }
  model->dtype = dtype;
  check(sw_engine_create(comm, params, kParams, sizeof *params, options, &model->engine));

  for (size_t i = 0; i < kParams; ++i) {
    const size_t count = shapes[i][0] * (params[i].ndim == 2 ? shapes[i][1] : 1);
    if (params[i].ndim == 2)
      initialize(model, i, count, i == 0 ? 1 : sqrtf(3 / (float)shapes[i][0]));
    if (dtype != SW_F32) make_wide(model, i, count);
    model->counts[i] = count;
    model->param_count += count;
  }
  for (int i = 0; i <= kLayers; ++i) {
    model->values[i] = allocate((size_t)kMaxBatch * kWidths[i]);
    model->grads[i] = allocate((size_t)kMaxBatch * kWidths[i]);
  }
  model->examples = ops_allocate(kMaxBatch * sizeof(Example));
  model->loss = allocate(1);
  ops_zero(model->loss, sizeof(float));
}

void model_destroy(Model* model) {
  sw_engine_destroy(model->engine);
  for (size_t i = 0; i < kParams; ++i) {
    sw_tensor_list_destroy(model->wide_lists[i]);
    ops_free(model->wide_weights[i]);
    ops_free(model->wide_grads[i]);
  }
  for (int i = 0; i <= kLayers; ++i) {
    ops_free(model->values[i]);
    ops_free(model->grads[i]);
  }
  ops_free(model->examples);
  ops_free(model->loss);
}

/* Those of a parameter's unit. At stage 3 its weights exist only between the two. */
static void acquire(const Model* model, size_t param, sw_pass pass) {
  check(sw_engine_acquire(model->engine, unit_of(param), pass, NULL, NULL, NULL));
}
static void release(const Model* model, size_t param, sw_pass pass) {
  check(sw_engine_release(model->engine, unit_of(param), pass, NULL));
}

static const float* weights(const Model* model, size_t param) {
  void* data = NULL;
  check(sw_engine_weights(model->engine, param, &data));
  if (model->dtype == SW_F32) return data;
  check(sw_unflatten(model->wide_lists[param], data, model->dtype, 1, 0, NULL));
  return model->wide_weights[param];
}

/* A buffer of zeros to add the gradient to. In fp32 it is the engine's own, so nothing is copied.
 */
static float* begin_gradient(const Model* model, size_t param) {
  if (model->dtype != SW_F32) {
    ops_zero(model->wide_grads[param], model->counts[param] * sizeof(float));
    return model->wide_grads[param];
  }
  void* data = NULL;
  check(sw_engine_grad_buffer(model->engine, param, &data, NULL, NULL));
  return data;
}

/* It is reduced while we go on. */
static void end_gradient(const Model* model, size_t param) {
  if (model->dtype != SW_F32) {
    check(sw_engine_add_grad(model->engine, param, model->wide_grads[param], SW_F32, NULL));
  }
  check(sw_engine_grad_ready(model->engine, param, NULL));
}

static Shape shape_of(const Model* model, int layer) {
  return (Shape){model->rows, kWidths[layer], kWidths[layer + 1]};
}

const float* model_forward(Model* model, const Example* examples, int count) {
  ops_copy(model->examples, examples, count * sizeof *examples);
  model->rows = count;
  acquire(model, 0, SW_FORWARD);
  embed(model->examples, count, weights(model, 0), model->values[0]);
  release(model, 0, SW_FORWARD);
  for (int layer = 0; layer < kLayers; ++layer) {
    float* y = model->values[layer + 1];
    acquire(model, matrix_of(layer), SW_FORWARD);
    dense(shape_of(model, layer), model->values[layer], weights(model, matrix_of(layer)),
          weights(model, bias_of(layer)), y);
    release(model, matrix_of(layer), SW_FORWARD);
    if (layer + 1 < kLayers) rectify(count * kWidths[layer + 1], y, y);
  }
  softmax(count, model->values[kLayers]);
  return model->values[kLayers];
}

static void layer_backward(Model* model, int layer) {
  const Shape shape = shape_of(model, layer);
  const float* x = model->values[layer];
  const float* dy = model->grads[layer + 1];
  float* dx = model->grads[layer];

  acquire(model, matrix_of(layer), SW_BACKWARD);
  dense_bias_backward(shape, dy, begin_gradient(model, bias_of(layer)));
  end_gradient(model, bias_of(layer));
  dense_matrix_backward(shape, x, dy, begin_gradient(model, matrix_of(layer)));
  end_gradient(model, matrix_of(layer));
  dense_input_backward(shape, weights(model, matrix_of(layer)), dy, dx);
  release(model, matrix_of(layer), SW_BACKWARD);
  if (layer > 0) rectify(shape.rows * shape.in, x, dx);
}

void model_backward(Model* model) {
  const float* scale = NULL;
  check(sw_engine_loss_scale(model->engine, &scale));
  cross_entropy(model->examples, model->rows, model->values[kLayers], scale, model->grads[kLayers],
                model->loss);
  for (int layer = kLayers - 1; layer >= 0; --layer) layer_backward(model, layer);

  acquire(model, 0, SW_BACKWARD);
  embed_backward(model->examples, model->rows, model->grads[0], begin_gradient(model, 0));
  end_gradient(model, 0);
  release(model, 0, SW_BACKWARD);
  check(sw_engine_backward_end(model->engine, NULL));
}
