/* A program written against Shardwise 1.0. It is never edited, and must go on working.
 *
 *     shardwise run -n N -- client resume FOLDER    checks what FOLDER holds, and trains on
 *     shardwise run -n 2 -- client save FOLDER      is how checkpoint/ was made
 *
 * Structs have the sizes of 1.0, as in a binary of that time. Expected values are PyTorch's. */
#include <math.h>
#include <shardwise/shardwise.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) expect(condition, #condition)
#define TRY(call) expect((call) == SW_OK, #call)
#define COUNT(array) (sizeof(array) / sizeof *(array))

static void expect(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "failed: %s\n%s\n", what, sw_last_error());
  exit(1);
}

enum { kW, kWide, kTied, kFrozen, kBuffer, kLength = 130 };
static int64_t buffer;

static sw_engine* make_engine(sw_comm* comm, int stage, int is_new) {
  static const int64_t five = 5, wide[] = {2, kLength / 2};
  float w[] = {1, 2, 3, 4, 5};
  uint8_t frozen = 200;
  const sw_param params[] = {
      {.name = "w", .dtype = SW_F32, .ndim = 1, .shape = &five, .data = is_new ? w : NULL},
      {.name = "wide é", .dtype = SW_BF16, .ndim = 2, .shape = wide, .group = 1},
      {.name = "tied", .dtype = SW_F32, .ndim = 1, .shape = &five, .tied_to = "w"},
      {.name = "frozen", .dtype = SW_U8, .data = is_new ? &frozen : NULL, .role = SW_FROZEN},
      {.name = "buffer", .dtype = SW_I64, .data = &buffer, .role = SW_BUFFER}};
  buffer = is_new ? (1 << 24) + 1 : 0;

  sw_optimizer groups[] = {SW_ADAMW_INIT, SW_SGD_INIT};
  groups[0].weight_decay = 0;
  groups[1].momentum = 0.5;
  if (is_new) groups[0].lr = 0.1, groups[1].lr = 1;
  sw_scaler scaler = SW_SCALER_INIT;
  scaler.struct_size = 40;
  scaler.initial = is_new ? 8 : 1;
  scaler.interval = 3;
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.struct_size = 120;
  options.stage = stage;
  options.groups = groups;
  options.group_count = COUNT(groups);
  options.scaler = &scaler;
  sw_engine* engine = NULL;
  TRY(sw_engine_create(comm, params, COUNT(params), sizeof *params, &options, &engine));
  return engine;
}

/* Element i of "wide" has the gradient i. */
static sw_step_report step(sw_engine* engine, const float* gradient) {
  const float* scale = NULL;
  float scaled[kLength];
  TRY(sw_engine_loss_scale(engine, &scale));
  TRY(sw_engine_acquire(engine, 0, SW_BACKWARD, NULL, NULL, NULL));
  for (int i = 0; i < 5; ++i) scaled[i] = *scale * gradient[i];
  TRY(sw_engine_add_grad(engine, kTied, scaled, SW_F32, NULL));
  for (int i = 0; i < kLength; ++i) scaled[i] = *scale * (float)i;
  TRY(sw_engine_add_grad(engine, kWide, scaled, SW_F32, NULL));
  TRY(sw_engine_release(engine, 0, SW_BACKWARD, NULL));
  TRY(sw_engine_backward_end(engine, NULL));
  TRY(sw_engine_step(engine, NULL, NULL));
  sw_step_report report = SW_STEP_REPORT_INIT;
  report.struct_size = 48;
  TRY(sw_engine_wait(engine, &report));
  return report;
}

static sw_sampler* make_sampler(int rank, int size) {
  sw_sampler_options options = SW_SAMPLER_OPTIONS_INIT;
  options.struct_size = 40;
  sw_sampler* sampler = NULL;
  TRY(sw_sampler_create(12, rank, size, &options, &sampler));
  return sampler;
}

static void save(sw_comm* comm, const char* folder) {
  sw_engine* engine = make_engine(comm, 2, 1);
  step(engine, (const float[]){1, 2, 3, 4, 5});
  step(engine, (const float[]){5, 4, 3, 2, 1});
  const char rank = (char)sw_comm_rank(comm);
  sw_sampler* sampler = make_sampler(rank, 2);
  sw_sampler_state state = SW_SAMPLER_STATE_INIT;
  TRY(sw_sampler_save(sampler, 0, 3, &state));
  const sw_blob blobs[] = {{.name = "sampler", .data = &state, .bytes = sizeof state},
                           {.name = "rank", .data = &rank, .bytes = 1, .per_rank = 1}};
  sw_save_options options = SW_SAVE_OPTIONS_INIT;
  options.struct_size = 48;
  options.blobs = blobs;
  options.blob_count = COUNT(blobs);
  TRY(sw_checkpoint_save(engine, folder, &options, NULL));
  sw_sampler_destroy(sampler);
  sw_engine_destroy(engine);
}

static void check_blobs(const char* folder) {
  sw_checkpoint* checkpoint = NULL;
  const void* data = NULL;
  size_t bytes = 0;
  TRY(sw_checkpoint_open(folder, &checkpoint));
  TRY(sw_checkpoint_verify(checkpoint, NULL, NULL));
  TRY(sw_checkpoint_blob(checkpoint, "rank", 1, &data, &bytes));
  EXPECT(sw_checkpoint_ranks(checkpoint) == 2 && bytes == 1 && *(const char*)data == 1);

  sw_sampler_state state;
  int64_t rest[6];
  TRY(sw_checkpoint_blob(checkpoint, "sampler", SW_SHARED, &data, &bytes));
  EXPECT(bytes == sizeof state);
  memcpy(&state, data, bytes);
  sw_sampler* sampler = make_sampler(0, 1);
  TRY(sw_sampler_resume(sampler, &state));
  TRY(sw_sampler_indices(sampler, 0, COUNT(rest), rest));
  EXPECT(memcmp(rest, (const int64_t[]){2, 10, 3, 1, 11, 6}, sizeof rest) == 0);
  sw_sampler_destroy(sampler);
  sw_checkpoint_destroy(checkpoint);
}

static void resume(sw_comm* comm, const char* folder) {
  sw_engine* engine = make_engine(comm, 3, 0);
  sw_load_options options = SW_LOAD_OPTIONS_INIT;
  options.struct_size = 24;
  TRY(sw_checkpoint_load(engine, folder, &options, NULL, NULL));
  EXPECT(step(engine, (const float[]){1, -1, 1, -1, 1}).loss_scale == 16);

  const float expected[] = {0.736282F, 1.744621F, 2.710099F, 3.750416F, 4.746478F};
  float w[5], wide[kLength];
  uint8_t frozen = 0;
  TRY(sw_engine_get_tensor(engine, kTied, "weights", w, sizeof w, 0, NULL));
  TRY(sw_engine_get_tensor(engine, kWide, "master", wide, sizeof wide, 0, NULL));
  TRY(sw_engine_get_tensor(engine, kFrozen, "weights", &frozen, 1, 0, NULL));
  TRY(sw_broadcast(w, w, COUNT(w), SW_F32, 0, comm, NULL));
  for (int i = 0; i < 5; ++i) EXPECT(fabsf(w[i] - expected[i]) < 2e-6F);
  for (int i = 0; i < kLength && sw_comm_rank(comm) == 0; ++i) {
    EXPECT(wide[i] == -(1 + 1.5F + 1.75F) * (float)i && frozen == 200);
  }
  EXPECT(buffer == (1 << 24) + 1);
  sw_engine_destroy(engine);
  check_blobs(folder);
}

static void use_kernels(sw_comm* comm) {
  float values[] = {3, 4}, flat[2];
  double norm = 0;
  const sw_tensor tensor = {.data = values, .count = 2, .dtype = SW_F32};
  sw_context_options options = SW_CONTEXT_OPTIONS_INIT;
  options.struct_size = 24;
  sw_context* context = NULL;
  sw_tensor_list* list = NULL;
  TRY(sw_context_create(&options, &context));
  TRY(sw_tensor_list_create(context, &tensor, 1, 24, 1, &list));
  TRY(sw_norm(list, 2, &norm, NULL, NULL));
  TRY(sw_flatten(list, flat, SW_F32, 2, 0, NULL));
  TRY(sw_all_reduce(flat, flat, 2, SW_F32, SW_OP_SUM, comm, NULL));
  EXPECT(norm == 5 && flat[1] == 8.0F * (float)sw_comm_size(comm));
  EXPECT(sw_norm(list, -1, &norm, NULL, NULL) == 2);
  sw_tensor_list_destroy(list);
  sw_context_destroy(context);
}

static int echo(void* context, const sw_rpc_request* request, sw_bytes* reply) {
  (void)context;
  return sw_bytes_append(reply, request->data, request->bytes);
}

static void use_rpc(sw_comm* comm) {
  const sw_rpc_function function = {.name = "echo", .handler = echo};
  sw_rpc_options options = SW_RPC_OPTIONS_INIT;
  options.struct_size = 40;
  sw_rpc* rpc = NULL;
  sw_bytes* reply = NULL;
  TRY(sw_rpc_create(comm, &function, 1, 24, &options, &rpc));
  TRY(sw_rpc_call(rpc, "worker0", "echo", "hi", 2, 0, &reply));
  EXPECT(strcmp(sw_bytes_data(reply), "hi") == 0);
  sw_bytes_destroy(reply);
  TRY(sw_rpc_shutdown(rpc, 0));
  sw_rpc_destroy(rpc);
}

int main(int argc, char** argv) {
  EXPECT(argc == 3);
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.struct_size = 72;
  sw_comm* comm = NULL;
  TRY(sw_comm_create(&options, &comm));
  (strcmp(argv[1], "save") == 0 ? save : resume)(comm, argv[2]);
  use_kernels(comm);
  use_rpc(comm);
  sw_comm_destroy(comm);
  return 0;
}
