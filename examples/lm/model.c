#include "model.h"

#include <cblas.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The parameters are the embedding, then the matrix and the bias of each layer. */
enum { kParams = 1 + 2 * kLayers };
static size_t matrix_of(int layer) { return 1 + 2 * (size_t)layer; }
static size_t bias_of(int layer) { return 2 + 2 * (size_t)layer; }

static const int kWidths[kLayers + 1] = {kContext * kEmbedding, kHidden, kHidden, kVocabulary};

void check(sw_status status) {
  if (status == SW_OK) return;
  fprintf(stderr, "train_lm: %s\n", sw_last_error());
  exit(1);
}

float random_fraction(void) { return (float)(lrand48() >> 7) / (1 << 24); }

static float* random_values(size_t count, float scale) {
  float* values = malloc(count * sizeof *values);
  if (values == NULL) abort();
  for (size_t i = 0; i < count; ++i) values[i] = scale * (2 * random_fraction() - 1);
  return values;
}

void model_create(Model* model, sw_comm* comm, const sw_engine_options* options) {
  static const char* const kNames[kParams] = {"embedding", "w1", "b1", "w2", "b2", "w3", "b3"};
  int64_t shapes[kParams][2] = {{kVocabulary, kEmbedding}};
  for (int layer = 0; layer < kLayers; ++layer) {
    shapes[matrix_of(layer)][0] = kWidths[layer];
    shapes[matrix_of(layer)][1] = shapes[bias_of(layer)][0] = kWidths[layer + 1];
  }
  sw_param params[kParams];
  for (size_t i = 0; i < kParams; ++i) {
    const int is_bias = shapes[i][1] == 0;
    const size_t count = shapes[i][0] * (is_bias ? 1 : shapes[i][1]);
    const float scale = i == 0 ? 1 : sqrtf(3 / (float)shapes[i][0]);
    params[i] = (sw_param){.name = kNames[i],
                           .dtype = SW_F32,
                           .ndim = is_bias ? 1 : 2,
                           .shape = shapes[i],
                           .data = is_bias ? NULL : random_values(count, scale),
                           .group = is_bias ? 1 : 0};
    model->param_count += count;
  }
  check(sw_engine_create(comm, params, kParams, sizeof *params, options, &model->engine));
  for (size_t i = 0; i < kParams; ++i) free(params[i].data);
  openblas_set_num_threads(1); /* The other cores have ranks of their own. */
}

static const float* weights(const Model* model, size_t param) {
  const void* data = NULL;
  check(sw_engine_weights(model->engine, param, &data));
  return data;
}

/* With `add` NULL the buffer starts at zero. */
static float* gradient(const Model* model, size_t param, int* add) {
  void* data = NULL;
  check(sw_engine_grad_buffer(model->engine, param, &data, add, NULL));
  return data;
}

static void softmax(float* row) {
  float largest = row[0];
  float total = 0;
  for (int i = 0; i < kVocabulary; ++i) largest = row[i] > largest ? row[i] : largest;
  for (int i = 0; i < kVocabulary; ++i) total += row[i] = expf(row[i] - largest);
  for (int i = 0; i < kVocabulary; ++i) row[i] /= total;
}

const float* model_forward(Model* model, const Example* examples, int count) {
  const float* embedding = weights(model, 0);
  for (size_t i = 0; i < (size_t)count * kContext; ++i) {
    const size_t byte = examples[i / kContext].context[i % kContext];
    memcpy(&model->values[0][i * kEmbedding], &embedding[byte * kEmbedding],
           sizeof(float) * kEmbedding);
  }
  for (int layer = 0; layer < kLayers; ++layer) {
    const int in = kWidths[layer];
    const int out = kWidths[layer + 1];
    const float* bias = weights(model, bias_of(layer));
    float* y = model->values[layer + 1];
    for (size_t row = 0; row < (size_t)count; ++row) memcpy(&y[row * out], bias, sizeof *y * out);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, count, out, in, 1, model->values[layer],
                in, weights(model, matrix_of(layer)), out, 1, y, out);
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

  float* db = gradient(model, bias_of(layer), NULL);
  for (size_t row = 0; row < kBatch; ++row) cblas_saxpy(out, 1, &dy[row * out], 1, db, 1);
  check(sw_engine_grad_ready(model->engine, bias_of(layer), NULL));

  /* The product goes straight into the engine's bucket, which is reduced while we go on. */
  int add = 0;
  float* dw = gradient(model, matrix_of(layer), &add);
  cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, in, out, kBatch, 1, x, in, dy, out,
              (float)add, dw, out);
  check(sw_engine_grad_ready(model->engine, matrix_of(layer), NULL));

  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, kBatch, in, out, 1, dy, out,
              weights(model, matrix_of(layer)), out, 0, dx, in);
  for (int i = 0; layer > 0 && i < kBatch * in; ++i) dx[i] = x[i] > 0 ? dx[i] : 0;
}

float model_backward(Model* model, const Example* examples) {
  const float* odds = model->values[kLayers];
  float loss = 0;
  for (int i = 0; i < kBatch * kVocabulary; ++i) {
    const int is_next = i % kVocabulary == examples[i / kVocabulary].next;
    if (is_next) loss -= logf(odds[i] + 1e-30F) / kBatch;
    model->grads[kLayers][i] = (odds[i] - (float)is_next) / kBatch;
  }
  for (int layer = kLayers - 1; layer >= 0; --layer) layer_backward(model, layer);

  float* embedding = gradient(model, 0, NULL);
  for (size_t i = 0; i < (size_t)kBatch * kContext; ++i) {
    const size_t byte = examples[i / kContext].context[i % kContext];
    cblas_saxpy(kEmbedding, 1, &model->grads[0][i * kEmbedding], 1, &embedding[byte * kEmbedding],
                1);
  }
  check(sw_engine_backward_end(model->engine, NULL));
  return loss;
}
