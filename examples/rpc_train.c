/* One main process drives its workers' optimizer steps by RPC, collects their state, and has them
 * save it. The workers share an engine at stage 2, and the main process holds no model at all.
 *
 *     rpc_train FOLDER */
#include <math.h>
#include <shardwise/shardwise.h>
#include <stdio.h>
#include <string.h>

enum { kWorkers = 2, kCount = 128, kSteps = 100 };

/* Functions that the library runs fail by leaving a message in `out`. */
static int complain(sw_bytes* out) {
  sw_bytes_append(out, sw_last_error(), strlen(sw_last_error()));
  return 1;
}
#define TRY(call) \
  if ((call) != SW_OK) return complain(out)

/* ---- A worker ---- */

typedef struct Trainer {
  sw_comm* team;
  sw_engine* engine;
} Trainer;

/* Takes a learning rate, and gives the loss. Worker r pulls weight i toward i + r. */
static int step(void* context, const sw_rpc_request* request, sw_bytes* out) {
  const Trainer* trainer = context;
  sw_optimizer sgd = SW_SGD_INIT;
  sgd.momentum = 0.5;
  memcpy(&sgd.lr, request->data, sizeof sgd.lr);
  TRY(sw_engine_set_optimizer(trainer->engine, 0, &sgd));

  float* w;
  float grad[kCount];
  double loss = 0;
  TRY(sw_engine_weights(trainer->engine, 0, (void**)&w));
  for (int i = 0; i < kCount; ++i) {
    grad[i] = w[i] - (float)(i + sw_comm_rank(trainer->team));
    loss += grad[i] * grad[i] / kCount;
  }
  TRY(sw_engine_add_grad(trainer->engine, 0, grad, SW_F32, NULL));
  TRY(sw_engine_backward_end(trainer->engine, NULL));
  TRY(sw_engine_step(trainer->engine, NULL, NULL));
  TRY(sw_bytes_append(out, &loss, sizeof loss));
  return 0;
}

/* Takes the name of a tensor, and gives this worker's shard of it. */
static int get_shard(void* context, const sw_rpc_request* request, sw_bytes* out) {
  sw_shard shard = SW_SHARD_INIT;
  TRY(sw_engine_shard(((Trainer*)context)->engine, 0, request->data, &shard));
  TRY(sw_bytes_append(out, shard.data, shard.count * sizeof(float)));
  return 0;
}

static int save(void* context, const sw_rpc_request* request, sw_bytes* out) {
  TRY(sw_checkpoint_save(((Trainer*)context)->engine, request->data, NULL, NULL));
  return 0;
}

static int be_worker(sw_comm* world, sw_comm* team, sw_bytes* out) {
  const int64_t shape = kCount;
  const sw_param param = {.name = "w", .dtype = SW_F32, .ndim = 1, .shape = &shape};
  sw_optimizer sgd = SW_SGD_INIT;
  sgd.momentum = 0.5;
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.groups = &sgd;
  options.group_count = 1;
  Trainer trainer = {team, NULL};
  TRY(sw_engine_create(team, &param, 1, sizeof param, &options, &trainer.engine));

  const sw_rpc_function functions[] = {
      {"step", step, &trainer}, {"get_shard", get_shard, &trainer}, {"save", save, &trainer}};
  sw_rpc* rpc;
  TRY(sw_rpc_create(world, functions, 3, sizeof functions[0], NULL, &rpc));
  const int failed =
      sw_rpc_shutdown(rpc, INFINITY) != SW_OK; /* Serves until the main one is done. */
  sw_rpc_destroy(rpc);
  sw_engine_destroy(trainer.engine);
  return failed ? complain(out) : 0;
}

/* ---- The main process ---- */

/* Starts all the calls before it waits for one, since steps and saves are collective. The replies
 * go to `replies` end to end. */
static int call_all(sw_rpc* rpc, const char* function, const void* data, size_t bytes,
                    void* replies, sw_bytes* out) {
  sw_rpc_future* futures[kWorkers];
  for (int i = 0; i < kWorkers; ++i) {
    TRY(sw_rpc_start(rpc, sw_rpc_worker_name(rpc, 1 + i), function, data, bytes, 0, &futures[i]));
  }
  for (size_t i = 0, filled = 0; i < kWorkers; ++i) {
    sw_bytes* reply;
    TRY(sw_rpc_wait(futures[i], INFINITY, &reply));
    if (replies != NULL)
      memcpy((char*)replies + filled, sw_bytes_data(reply), sw_bytes_size(reply));
    filled += sw_bytes_size(reply);
    sw_bytes_destroy(reply);
    sw_rpc_future_destroy(futures[i]);
  }
  return 0;
}

static int be_main(sw_comm* world, const char* folder, sw_bytes* out) {
  sw_rpc* rpc;
  TRY(sw_rpc_create(world, NULL, 0, 0, NULL, &rpc));
  for (int i = 0; i <= kSteps; ++i) {
    const double lr = 0.5 / (1 + 0.01 * i);
    double losses[kWorkers];
    if (call_all(rpc, "step", &lr, sizeof lr, losses, out)) return 1;
    if (i % 50 == 0) printf("step %3d: loss %.2f\n", i, (losses[0] + losses[1]) / kWorkers);
  }

  float weights[kCount];
  float momentum[kCount];
  if (call_all(rpc, "get_shard", "master", sizeof "master", weights, out) ||
      call_all(rpc, "get_shard", "moment1", sizeof "moment1", momentum, out) ||
      call_all(rpc, "save", folder, strlen(folder) + 1, NULL, out)) {
    return 1;
  }
  printf("the last weight's momentum is %.2f\n", fabsf(momentum[kCount - 1]));
  TRY(sw_rpc_shutdown(rpc, 0));
  sw_rpc_destroy(rpc);
  TRY(sw_bytes_append(out, weights, sizeof weights));
  return 0;
}

static int be_rank(void* folder, int rank, sw_bytes* out) {
  sw_comm* world;
  sw_comm* team;
  TRY(sw_comm_create(NULL, &world));
  TRY(sw_comm_split(world, rank == 0 ? -1 : 0, rank, &team));
  const int status = rank == 0 ? be_main(world, folder, out) : be_worker(world, team, out);
  sw_comm_destroy(team);
  sw_comm_destroy(world);
  return status;
}

int main(int argc, char** argv) {
  if (argc != 2) return fprintf(stderr, "usage: rpc_train FOLDER\n"), 2;
  sw_bytes* result;
  const sw_status status = sw_spawn(be_rank, argv[1], 1 + kWorkers, NULL, &result, NULL);
  if (status == SW_OK) {
    const float* w = sw_bytes_data(result);
    printf("w = %.2f, %.2f, ..., %.2f\n", w[0], w[1], w[kCount - 1]);
  } else {
    fprintf(stderr, "%s\n", sw_last_error());
  }
  sw_bytes_destroy(result);
  return status != SW_OK;
}
