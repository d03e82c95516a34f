/* The arithmetic of the language model, on the host in ops_host.c and on a GPU in ops_cuda.cu.
 *
 * Pointers are to the device's memory, and matrices are in row-major order. On a GPU the work is
 * queued on the default stream. */
#ifndef EXAMPLES_LM_OPS_H_
#define EXAMPLES_LM_OPS_H_

#include <shardwise/shardwise.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { kVocabulary = 256, kContext = 16, kEmbedding = 24 };

/* A context, and the byte that follows it. */
typedef struct Example {
  unsigned char context[kContext];
  unsigned char next;
} Example;

sw_device ops_device(void);
/* Makes the communicator's device the one that the rest use. */
void ops_start(const sw_comm* comm);

void* ops_allocate(size_t bytes);
void ops_free(void* data);
void ops_zero(void* data, size_t bytes);
/* Either end may be host memory, which is free for reuse when it returns. */
void ops_copy(void* to, const void* from, size_t bytes);

/* A row of x is the embeddings of an example's context, end to end. */
void embed(const Example* examples, int rows, const float* table, float* x);
/* Adds to `dtable`. */
void embed_backward(const Example* examples, int rows, const float* dx, float* dtable);

typedef struct Shape {
  int rows;
  int in;
  int out;
} Shape;

/* y = x w + bias */
void dense(Shape shape, const float* x, const float* w, const float* bias, float* y);
/* The first two add to their results. */
void dense_bias_backward(Shape shape, const float* dy, float* dbias);
void dense_matrix_backward(Shape shape, const float* x, const float* dy, float* dw);
void dense_input_backward(Shape shape, const float* w, const float* dy, float* dx);

/* Zeroes `values` wherever `gate` is not above 0. That is ReLU, and its backward pass too. */
void rectify(int count, const float* gate, float* values);

/* In place, on rows of kVocabulary. */
void softmax(int rows, float* values);
/* Adds the mean cross entropy to `*loss`. Its gradient is multiplied by `*scale`. */
void cross_entropy(const Example* examples, int rows, const float* odds, const float* scale,
                   float* dlogits, float* loss);

#ifdef __cplusplus
}
#endif
#endif /* EXAMPLES_LM_OPS_H_ */
