// A thread for each result. A real model would use cuBLAS, which the simulator cannot run.
#include <cstdio>
#include <cstdlib>

#include "ops.h"

namespace {

void check_cuda(cudaError_t code) {
  if (code == cudaSuccess) return;
  std::fprintf(stderr, "train_lm: %s\n", cudaGetErrorString(code));
  std::exit(1);
}

template <class Body>
__global__ void for_each_kernel(int count, Body body) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

// Queues body(i) for each i below `count`.
template <class Body>
void for_each(int count, Body body) {
  constexpr int kThreads = 128;
  for_each_kernel<<<(count + kThreads - 1) / kThreads, kThreads>>>(count, body);
  check_cuda(cudaGetLastError());
}

__device__ float dot(int count, const float* a, int a_stride, const float* b, int b_stride) {
  float total = 0;
  for (int k = 0; k < count; ++k) total += a[k * a_stride] * b[k * b_stride];
  return total;
}

// The place in the table of element `i` of x.
__device__ int place_of(const Example* examples, int i) {
  const int position = i / kEmbedding;
  return examples[position / kContext].context[position % kContext] * kEmbedding + i % kEmbedding;
}

}  // namespace

sw_device ops_device() { return SW_DEVICE_CUDA; }
void ops_start(const sw_comm* comm) { check_cuda(cudaSetDevice(sw_comm_device_index(comm))); }

void* ops_allocate(size_t bytes) {
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, bytes));
  return data;
}

void ops_free(void* data) { check_cuda(cudaFree(data)); }
void ops_zero(void* data, size_t bytes) { check_cuda(cudaMemsetAsync(data, 0, bytes)); }
void ops_copy(void* to, const void* from, size_t bytes) {
  check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

void embed(const Example* examples, int rows, const float* table, float* x) {
  for_each(rows * kContext * kEmbedding,
           [=] __device__(int i) { x[i] = table[place_of(examples, i)]; });
}

void embed_backward(const Example* examples, int rows, const float* dx, float* dtable) {
  for_each(rows * kContext * kEmbedding,
           [=] __device__(int i) { atomicAdd(&dtable[place_of(examples, i)], dx[i]); });
}

void dense(Shape s, const float* x, const float* w, const float* bias, float* y) {
  for_each(s.rows * s.out, [=] __device__(int i) {
    y[i] = bias[i % s.out] + dot(s.in, &x[i / s.out * s.in], 1, &w[i % s.out], s.out);
  });
}

void dense_bias_backward(Shape s, const float* dy, float* dbias) {
  for_each(s.out, [=] __device__(int i) {
    for (int row = 0; row < s.rows; ++row) dbias[i] += dy[row * s.out + i];
  });
}

void dense_matrix_backward(Shape s, const float* x, const float* dy, float* dw) {
  for_each(s.in * s.out, [=] __device__(int i) {
    dw[i] += dot(s.rows, &x[i / s.out], s.in, &dy[i % s.out], s.out);
  });
}

void dense_input_backward(Shape s, const float* w, const float* dy, float* dx) {
  for_each(s.rows * s.in, [=] __device__(int i) {
    dx[i] = dot(s.out, &dy[i / s.in * s.out], 1, &w[i % s.in * s.out], 1);
  });
}

void rectify(int count, const float* gate, float* values) {
  for_each(count, [=] __device__(int i) { values[i] = gate[i] > 0 ? values[i] : 0; });
}

void softmax(int rows, float* values) {
  for_each(rows, [=] __device__(int r) {
    float* row = &values[r * kVocabulary];
    float largest = row[0];
    float total = 0;
    for (int i = 0; i < kVocabulary; ++i) largest = fmaxf(largest, row[i]);
    for (int i = 0; i < kVocabulary; ++i) total += row[i] = expf(row[i] - largest);
    for (int i = 0; i < kVocabulary; ++i) row[i] /= total;
  });
}

void cross_entropy(const Example* examples, int rows, const float* odds, const float* scale,
                   float* dlogits, float* loss) {
  for_each(rows * kVocabulary, [=] __device__(int i) {
    const bool is_next = i % kVocabulary == examples[i / kVocabulary].next;
    if (is_next) atomicAdd(loss, -logf(odds[i] + 1e-30F) / rows);
    dlogits[i] = *scale * (odds[i] - is_next) / rows;
  });
}
