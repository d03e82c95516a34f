/* What the manual's C takes for granted: the reader's own variables and functions. */
#include <math.h>
#include <shardwise/shardwise.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern sw_comm* comm;
extern sw_engine* engine;
extern sw_sampler* sampler;
extern sw_stream stream;
extern sw_clipping clipping;
extern sw_optimizer optimizer;
extern float* values;
extern size_t count, samples, units, param, params, batches_consumed;
extern uint64_t epoch;
extern int rank, size, steps;

int has_batch(void);
double tokens(void);
void forward(size_t unit);
void backward(size_t unit);
void add_gradient(const void* weights, void* grad);
void forward_and_backward(void);
void train_on(const int64_t* indices, size_t count);
