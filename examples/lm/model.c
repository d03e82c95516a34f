#include "model.h"

#include <cblas.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static float* allocate(size_t count) {
  float* values = calloc(count, sizeof *values);
  if (values == NULL) abort();
  return values;
}

/* One tensor at a time, so that no rank ever holds the whole model. */
static void initialize(Model* model, size_t param, size_t count, float scale) {
  float* values = allocate(count);
  for (size_t i = 0; i < count; ++i) values[i] = scale * (2 * random_fraction() - 1);
  check(sw_engine_set_tensor(model->engine, param, "master", values, count * sizeof *values, 0,
                             NULL));
  free(values);
}

static void make_wide(Model* model, size_t param, size_t count) {
  const sw_tensor tensor = {model->wide_weights[param] = allocate(count), count, SW_F32, 0};
  model->wide_grads[param] = allocate(count);
  sw_context* context = NULL;
  check(sw_context_create(NULL, &context));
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
  openblas_set_num_threads(1); /* The other cores have ranks of their own. */
}

void model_destroy(Model* model) {
  sw_engine_destroy(model->engine);
  for (size_t i = 0; i < kParams; ++i) {
    sw_tensor_list_destroy(model->wide_lists[i]);
    free(model->wide_weights[i]);
    free(model->wide_grads[i]);
  }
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
    return memset(model->wide_grads[param], 0, model->counts[param] * sizeof(float));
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

static void softmax(float* row) {
  float largest = row[0];
  float total = 0;
  for (int i = 0; i < kVocabulary; ++i) largest = row[i] > largest ? row[i] : largest;
  for (int i = 0; i < kVocabulary; ++i) total += row[i] = expf(row[i] - largest);
  for (int i = 0; i < kVocabulary; ++i) row[i] /= total;
}

const float* model_forward(Model* model, const Example* examples, int count) {
  acquire(model, 0, SW_FORWARD);
  const float* embedding = weights(model, 0);
  for (size_t i = 0; i < (size_t)count * kContext; ++i) {
    const size_t byte = examples[i / kContext].context[i % kContext];
    memcpy(&model->values[0][i * kEmbedding], &embedding[byte * kEmbedding],
           sizeof(float) * kEmbedding);
  }
  release(model, 0, SW_FORWARD);
  for (int layer = 0; layer < kLayers; ++layer) {
    acquire(model, matrix_of(layer), SW_FORWARD);
    const int in = kWidths[layer];
    const int out = kWidths[layer + 1];
    const float* bias = weights(model, bias_of(layer));
    float* y = model->values[layer + 1];
    for (size_t row = 0; row < (size_t)count; ++row) memcpy(&y[row * out], bias, sizeof *y * out);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, count, out, in, 1, model->values[layer],
                in, weights(model, matrix_of(layer)), out, 1, y, out);
    release(model, matrix_of(layer), SW_FORWARD);
    for (int i = 0; layer + 1 < kLayers && i < count * out; ++i) y[i] = y[i] > 0 ? y[i] : 0;
  }
  for (size_t row = 0; row < (size_t)count; ++row)
    softmax(&model->values[kLayers][row * kVocabulary]);
  return model->values[kLayers];
}

static void layer_backward(Model* model, int layer) {
  const int in = kWidths[layer];
  const int out = kWidths[layer + 1];
  const float* x = model->values[layer];
  const float* dy = model->grads[layer + 1];
  float* dx = model->grads[layer];

  acquire(model, matrix_of(layer), SW_BACKWARD);
  float* db = begin_gradient(model, bias_of(layer));
  for (size_t row = 0; row < kBatch; ++row) cblas_saxpy(out, 1, &dy[row * out], 1, db, 1);
  end_gradient(model, bias_of(layer));

  float* dw = begin_gradient(model, matrix_of(layer));
  cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, in, out, kBatch, 1, x, in, dy, out, 1, dw,
              out);
  end_gradient(model, matrix_of(layer));

  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, kBatch, in, out, 1, dy, out,
              weights(model, matrix_of(layer)), out, 0, dx, in);
  release(model, matrix_of(layer), SW_BACKWARD);
  for (int i = 0; layer > 0 && i < kBatch * in; ++i) dx[i] = x[i] > 0 ? dx[i] : 0;
}

float model_backward(Model* model, const Example* examples) {
  const float* odds = model->values[kLayers];
  const float* scale = NULL;
  check(sw_engine_loss_scale(model->engine, &scale));
  float loss = 0;
  for (int i = 0; i < kBatch * kVocabulary; ++i) {
    const int is_next = i % kVocabulary == examples[i / kVocabulary].next;
    if (is_next) loss -= logf(odds[i] + 1e-30F) / kBatch;
    model->grads[kLayers][i] = *scale * (odds[i] - (float)is_next) / kBatch;
  }
  for (int layer = kLayers - 1; layer >= 0; --layer) layer_backward(model, layer);

  acquire(model, 0, SW_BACKWARD);
  float* embedding = begin_gradient(model, 0);
  for (size_t i = 0; i < (size_t)kBatch * kContext; ++i) {
    const size_t byte = examples[i / kContext].context[i % kContext];
    cblas_saxpy(kEmbedding, 1, &model->grads[0][i * kEmbedding], 1, &embedding[byte * kEmbedding],
                1);
  }
  end_gradient(model, 0);
  release(model, 0, SW_BACKWARD);
  check(sw_engine_backward_end(model->engine, NULL));
  return loss;
}
