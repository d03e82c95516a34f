#include <cblas.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops.h"

sw_device ops_device(void) { return SW_DEVICE_HOST; }

void ops_start(const sw_comm* comm) {
  (void)comm;
  openblas_set_num_threads(1); /* The other cores have ranks of their own. */
}

void* ops_allocate(size_t bytes) {
  void* data = malloc(bytes);
  if (data == NULL) abort();
  return data;
}

void ops_free(void* data) { free(data); }
void ops_zero(void* data, size_t bytes) { memset(data, 0, bytes); }
void ops_copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

void embed(const Example* examples, int rows, const float* table, float* x) {
  for (size_t i = 0; i < (size_t)rows * kContext; ++i) {
    const size_t byte = examples[i / kContext].context[i % kContext];
    memcpy(&x[i * kEmbedding], &table[byte * kEmbedding], sizeof(float) * kEmbedding);
  }
}

void embed_backward(const Example* examples, int rows, const float* dx, float* dtable) {
  for (size_t i = 0; i < (size_t)rows * kContext; ++i) {
    const size_t byte = examples[i / kContext].context[i % kContext];
    cblas_saxpy(kEmbedding, 1, &dx[i * kEmbedding], 1, &dtable[byte * kEmbedding], 1);
  }
}

void dense(Shape s, const float* x, const float* w, const float* bias, float* y) {
  for (size_t row = 0; row < (size_t)s.rows; ++row) {
    memcpy(&y[row * s.out], bias, sizeof *y * s.out);
  }
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, s.rows, s.out, s.in, 1, x, s.in, w, s.out,
              1, y, s.out);
}

void dense_bias_backward(Shape s, const float* dy, float* dbias) {
  for (size_t row = 0; row < (size_t)s.rows; ++row) {
    cblas_saxpy(s.out, 1, &dy[row * s.out], 1, dbias, 1);
  }
}

void dense_matrix_backward(Shape s, const float* x, const float* dy, float* dw) {
  cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, s.in, s.out, s.rows, 1, x, s.in, dy, s.out,
              1, dw, s.out);
}

void dense_input_backward(Shape s, const float* w, const float* dy, float* dx) {
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, s.rows, s.in, s.out, 1, dy, s.out, w, s.out,
              0, dx, s.in);
}

void rectify(int count, const float* gate, float* values) {
  for (int i = 0; i < count; ++i) values[i] = gate[i] > 0 ? values[i] : 0;
}

void softmax(int rows, float* values) {
  for (float* row = values; rows-- > 0; row += kVocabulary) {
    float largest = row[0];
    float total = 0;
    for (int i = 0; i < kVocabulary; ++i) largest = row[i] > largest ? row[i] : largest;
    for (int i = 0; i < kVocabulary; ++i) total += row[i] = expf(row[i] - largest);
    for (int i = 0; i < kVocabulary; ++i) row[i] /= total;
  }
}

void cross_entropy(const Example* examples, int rows, const float* odds, const float* scale,
                   float* dlogits, float* loss) {
  for (int i = 0; i < rows * kVocabulary; ++i) {
    const int is_next = i % kVocabulary == examples[i / kVocabulary].next;
    if (is_next) *loss -= logf(odds[i] + 1e-30F) / (float)rows;
    dlogits[i] = *scale * (odds[i] - (float)is_next) / (float)rows;
  }
}
