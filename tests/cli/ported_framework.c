// The framework that docs/porting-c.md ports, around that page's own code, which is in "page.c".
//
//     shardwise run -n 2 -- ported_framework STEP
//
// Trains as the program does after that step of the port, or for 0 with an AdamW of its own. Prints
// rank 0's first and last loss, and the bytes that a rank holds for each parameter.
#include "manual_context.h"

enum { kLayers = 64, kWidth = 384, kUpdates = 6 };

// Two buckets of the default size would hold all of this small model.
static sw_engine_options options_with_small_buckets(void) {
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.bucket_bytes = 1 << 20;
  return options;
}
#undef SW_ENGINE_OPTIONS_INIT
#define SW_ENGINE_OPTIONS_INIT options_with_small_buckets()

#include "page.c"

sw_comm* comm;
sw_engine* engine;
sw_clipping clipping = SW_CLIPPING_INIT;

static float activations[kLayers + 1][kWidth];
static float output_grad[kWidth];
static double loss;
static double peak_bytes;

// The proportional set size, which divides each shared page among the processes that map it.
static double process_bytes(void) {
  FILE* file = fopen("/proc/self/smaps_rollup", "r");
  char line[256];
  while (file && fgets(line, sizeof line, file)) {
    if (strncmp(line, "Pss:", 4) != 0) continue;
    fclose(file);
    return 1024 * strtod(line + 4, NULL);
  }
  abort();
}

// Layer l computes x + W x + b, where W is tensor 2 l and b is tensor 2 l + 1.
void layer_forward(Model* model, size_t layer) {
  const Tensor* matrix = &model->tensors[2 * layer];
  const Tensor* bias = matrix + 1;
  const float* x = activations[layer];
  for (int row = 0; row < kWidth; ++row) {
    float sum = x[row] + bias->data[row];
    for (int i = 0; i < kWidth; ++i) sum += matrix->data[row * kWidth + i] * x[i];
    activations[layer + 1][row] = sum;
  }
  if (layer + 1 < kLayers) return;
  memcpy(output_grad, activations[kLayers], sizeof output_grad);
  loss = 0;
  for (int i = 0; i < kWidth; ++i) loss += 0.5 * output_grad[i] * output_grad[i];
}

void layer_backward(Model* model, size_t layer) {
  const Tensor* matrix = &model->tensors[2 * layer];
  const Tensor* bias = matrix + 1;
  float input_grad[kWidth];
  memcpy(input_grad, output_grad, sizeof input_grad);
  for (int row = 0; row < kWidth; ++row) {
    bias->grad[row] += output_grad[row];
    for (int i = 0; i < kWidth; ++i) {
      matrix->grad[row * kWidth + i] += output_grad[row] * activations[layer][i];
      input_grad[i] += output_grad[row] * matrix->data[row * kWidth + i];
    }
  }
  memcpy(output_grad, input_grad, sizeof output_grad);
  if (layer == 0) peak_bytes = process_bytes();
}

static void add_gradients(Model* model) {
  for (size_t layer = 0; layer < kLayers; ++layer) layer_forward(model, layer);
  for (size_t layer = kLayers; layer-- > 0;) layer_backward(model, layer);
}

void model_forward_backward(Model* model) {
  memset(model->grads, 0, model->param_count * sizeof(float));
  add_gradients(model);
}

static void load_sample_of(int rank) {
  for (int i = 0; i < kWidth; ++i) activations[0][i] = sinf((float)(i * (rank + 1)));
}

static Model make_model(void) {
  static Tensor tensors[2 * kLayers];
  static char names[2 * kLayers][16];
  Model model = {.tensors = tensors,
                 .tensor_count = 2 * kLayers,
                 .layer_count = kLayers,
                 .param_count = kLayers * (kWidth + 1) * kWidth};
  model.params = malloc(model.param_count * sizeof(float));
  model.grads = malloc(model.param_count * sizeof(float));
  for (size_t i = 0; i < model.param_count; ++i) {
    model.params[i] = 1e-6f * (float)((int)(i * 7919 % 2003) - 1001);
  }
  size_t offset = 0;
  for (int i = 0; i < 2 * kLayers; ++i) {
    const int64_t rows = i % 2 == 0 ? kWidth : 1;
    snprintf(names[i], sizeof names[i], "tensor%d", i);
    tensors[i] = (Tensor){.name = names[i],
                          .ndim = 2,
                          .shape = {rows, kWidth},
                          .layer = i / 2,
                          .data = model.params + offset,
                          .grad = model.grads + offset};
    offset += rows * kWidth;
  }
  return model;
}

// The original program's step, in which every rank trains on the samples of all ranks.
static void train_step_unsharded(Model* model, const sw_optimizer* adamw, int update) {
  static float *moment1, *moment2;
  if (update == 1) {
    moment1 = calloc(model->param_count, sizeof(float));
    moment2 = calloc(model->param_count, sizeof(float));
  }
  const int ranks = sw_comm_size(comm);
  memset(model->grads, 0, model->param_count * sizeof(float));
  for (int sample = ranks; sample-- > 0;) {  // `loss` ends as that of rank 0's sample.
    load_sample_of(sample);
    add_gradients(model);
  }
  const double correction1 = 1 - pow(adamw->beta1, update);
  const double correction2 = 1 - pow(adamw->beta2, update);
  for (size_t i = 0; i < model->param_count; ++i) {
    const double grad = (double)model->grads[i] / ranks;
    moment1[i] = adamw->beta1 * moment1[i] + (1 - adamw->beta1) * grad;
    moment2[i] = adamw->beta2 * moment2[i] + (1 - adamw->beta2) * grad * grad;
    const double change = moment1[i] / correction1 / (sqrt(moment2[i] / correction2) + adamw->eps);
    model->params[i] -= adamw->lr * (change + adamw->weight_decay * model->params[i]);
  }
}

int main(int argc, char** argv) {
  if (argc != 2 || sw_comm_create(NULL, &comm) != SW_OK) return 1;
  const int port_step = atoi(argv[1]);
  const double bytes_at_start = process_bytes();
  Model model = make_model();
  sw_optimizer adamw = SW_ADAMW_INIT;
  adamw.lr = 1e-5;

  if (port_step == 1) create_flat_engine(&model, &adamw);
  if (port_step >= 2) create_engine(&model, &adamw, port_step == 4 ? 3 : 2);
  if (port_step == 2 || port_step == 3) use_engine_weights(&model);
  if (port_step >= 3) free(model.grads);

  load_sample_of(sw_comm_rank(comm));
  double first_loss = 0;
  for (int update = 1; update <= kUpdates; ++update) {
    if (port_step == 0) train_step_unsharded(&model, &adamw, update);
    if (port_step == 1) train_step_flat(&model);
    if (port_step == 2) train_step_by_tensor(&model);
    if (port_step == 3) train_step_by_layer(&model);
    if (port_step == 4) train_step(&model);
    if (update == 1) first_loss = loss;
  }

  double bytes = (peak_bytes - bytes_at_start) / (double)model.param_count;
  if (sw_all_reduce(&bytes, &bytes, 1, SW_F64, SW_OP_AVG, comm, NULL) != SW_OK) return 1;
  if (sw_comm_rank(comm) == 0) printf("%f %f %f\n", first_loss, loss, bytes);
  sw_engine_destroy(engine);
  sw_comm_destroy(comm);
  return 0;
}
