/* Trains the language model of model.h on a text file:
 *
 *     shardwise run -n 2 -- train_lm [--steps N] [--stage S] [--precision P] [--batch N]
 *                                    [--sample BYTES] [--checkpoints DIR] [FILE]
 *
 * train_lm_cuda is the same program on GPUs.
 * With a folder for checkpoints it takes a snapshot after each step, and goes on from the latest
 * state on any number of ranks. So `shardwise run --max-restarts N` repeats at most one step. */
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

/* A run sees far less than this, so the rest of a longer file is not read. */
enum { kMaxTextBytes = 16 << 20, kReports = 20 };

typedef struct Settings {
  const char* path;
  int steps;
  int stage;
  int batch;
  int sample_bytes;
  const char* precision;
  const char* checkpoints;
} Settings;

/* Every position of the text is a sample. */
typedef struct Data {
  unsigned char* text;
  size_t length;
  sw_sampler* sampler;
  uint64_t epoch;
  /* Since the epoch was started or resumed. */
  size_t consumed;
} Data;

static void quit(const char* subject, const char* problem) {
  fprintf(stderr, "train_lm: %s: %s\n", subject, problem);
  exit(1);
}

static void usage(void) {
  quit("usage",
       "train_lm [--steps N] [--stage 0..3] [--precision fp32|bf16|fp16] [--batch 1..128] "
       "[--sample BYTES] [--checkpoints DIR] [FILE]");
}

static int number(const char* text, long least) {
  char* end = NULL;
  const long value = text != NULL ? strtol(text, &end, 10) : 0;
  if (end == text || *end != '\0' || value < least || value > 100000000) usage();
  return (int)value;
}

static sw_dtype dtype_of(const char* precision) {
  if (strcmp(precision, "bf16") == 0) return SW_BF16;
  if (strcmp(precision, "fp16") == 0) return SW_F16;
  if (strcmp(precision, "fp32") != 0) usage();
  return SW_F32;
}

static Settings read_settings(char** words) {
  Settings settings = {"/usr/share/common-licenses/GPL-3", 1500, 2, kMaxBatch, 400, "fp32", NULL};
  while (*++words != NULL) {
    if (strcmp(*words, "--steps") == 0) {
      settings.steps = number(*++words, 1);
    } else if (strcmp(*words, "--stage") == 0) {
      settings.stage = number(*++words, 0);
    } else if (strcmp(*words, "--batch") == 0) {
      settings.batch = number(*++words, 1);
      if (settings.batch > kMaxBatch) usage();
    } else if (strcmp(*words, "--sample") == 0) {
      settings.sample_bytes = number(*++words, 0);
    } else if (strcmp(*words, "--precision") == 0 && words[1] != NULL) {
      settings.precision = *++words;
    } else if (strcmp(*words, "--checkpoints") == 0 && words[1] != NULL && *words[1] != '\0') {
      settings.checkpoints = *++words;
    } else if (strncmp(*words, "--", 2) == 0) {
      usage();
    } else {
      settings.path = *words;
    }
  }
  return settings;
}

static Data read_data(const char* path, const sw_comm* comm) {
  Data data = {.text = malloc(kMaxTextBytes)};
  FILE* file = fopen(path, "rb");
  if (file == NULL || data.text == NULL) quit(path, strerror(errno));
  data.length = fread(data.text, 1, kMaxTextBytes, file);
  if (data.length == 0) quit(path, ferror(file) ? strerror(errno) : "the file is empty");
  fclose(file);
  check(
      sw_sampler_create(data.length, sw_comm_rank(comm), sw_comm_size(comm), NULL, &data.sampler));
  return data;
}

static Example next_example(Data* data) {
  int64_t start = 0;
  size_t count = 0;
  while (check(sw_sampler_next_batch(data->sampler, &start, &count)), count == 0) {
    check(sw_sampler_set_epoch(data->sampler, ++data->epoch));
    data->consumed = 0;
  }
  ++data->consumed;
  Example example = {.next = data->text[(start + kContext) % data->length]};
  for (int i = 0; i < kContext; ++i) example.context[i] = data->text[(start + i) % data->length];
  return example;
}

/* What a checkpoint holds besides the engine. */
typedef struct Progress {
  int64_t step;
  sw_sampler_state sampler;
} Progress;

/* Takes a snapshot. If asked it also saves a checkpoint, and training goes on while that is
 * written.
 */
static void keep(Model* model, const Data* data, const char* folder, int step, int saves) {
  Progress progress = {step, SW_SAMPLER_STATE_INIT};
  check(sw_sampler_save(data->sampler, data->epoch, data->consumed, &progress.sampler));
  const sw_blob blob = {.name = "progress", .data = &progress, .bytes = sizeof progress};
  sw_save_options options = SW_SAVE_OPTIONS_INIT;
  options.blobs = &blob;
  options.blob_count = 1;
  check(sw_snapshot(model->engine, folder, &options, NULL, NULL));
  if (!saves) return;
  options.keep_last = 2;
  options.background = 1;
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/step-%d", folder, step) >= PATH_MAX) quit(folder, "too long");
  check(sw_checkpoint_save(model->engine, path, &options, NULL));
}

/* Returns how many steps are done. */
static int resume(Model* model, Data* data, const char* folder) {
  sw_checkpoint* resumed = NULL;
  if (folder != NULL) check(sw_resume(model->engine, folder, NULL, &resumed, NULL));
  if (resumed == NULL) return 0;
  const void* blob = NULL;
  size_t bytes = 0;
  check(sw_checkpoint_blob(resumed, "progress", SW_SHARED, &blob, &bytes));
  Progress progress;
  if (bytes != sizeof progress) quit(folder, "another program saved to it");
  memcpy(&progress, blob, bytes);
  sw_checkpoint_destroy(resumed);
  check(sw_sampler_resume(data->sampler, &progress.sampler));
  data->epoch = progress.sampler.epoch;
  return (int)progress.step;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* A short warm-up, then a straight line to zero. */
static void schedule(Model* model, sw_optimizer* groups, int step, int steps) {
  for (size_t group = 0; group < 2; ++group) {
    groups[group].lr = 4e-3 * fmin(step / 20.0, 1 - (step - 1.0) / steps);
    check(sw_engine_set_optimizer(model->engine, group, &groups[group]));
  }
}

/* The mean over the ranks of the losses since the last call. */
static float take_loss(Model* model, sw_comm* comm) {
  float loss = 0;
  check(sw_all_reduce(model->loss, model->loss, 1, SW_F32, SW_OP_AVG, comm, NULL));
  check(sw_comm_wait(comm));
  ops_copy(&loss, model->loss, sizeof loss);
  ops_zero(model->loss, sizeof loss);
  return loss;
}

/* Returns 0 if it was asked to stop before the end. */
static int train(Model* model, sw_comm* comm, Data* data, sw_optimizer* groups,
                 const Settings* settings) {
  const int steps = settings->steps;
  const char* folder = settings->checkpoints;
  const int done = resume(model, data, folder);
  if (done > 0 && sw_comm_rank(comm) == 0) printf("Resumed after step %d\n", done);
  sw_clipping clipping = SW_CLIPPING_INIT;
  clipping.max_norm = 1;
  const double start = now();
  int should_stop = 0;
  for (int step = done + 1, reported = done; step <= steps && !should_stop; ++step) {
    Example batch[kMaxBatch];
    for (int i = 0; i < settings->batch; ++i) batch[i] = next_example(data);
    model_forward(model, batch, settings->batch);
    model_backward(model);
    schedule(model, groups, step, steps);
    check(sw_engine_step(model->engine, &clipping, NULL));

    const int reports =
        step == done + 1 || step == steps || step % ((steps + kReports - 1) / kReports) == 0;
    if (reports) {
      sw_step_report report = SW_STEP_REPORT_INIT;
      check(sw_engine_wait(model->engine, &report));
      const float loss = take_loss(model, comm);
      if (sw_comm_rank(comm) == 0) {
        printf("step %4d/%d   loss %.4f   gradient norm %.2f   %6.0f tokens/s\n", step, steps,
               loss / (float)(step - reported), report.norm,
               (double)(step - done) * settings->batch * sw_comm_size(comm) / (now() - start));
        fflush(stdout);
      }
      reported = step;
    }
    if (folder == NULL) continue;
    check(sw_should_stop(comm, &should_stop));
    keep(model, data, folder, step, reports || should_stop);
    if (should_stop && sw_comm_rank(comm) == 0) printf("Stopped after step %d\n", step);
  }
  check(sw_checkpoint_wait(model->engine, INFINITY));
  return !should_stop;
}

static void print_memory(const Model* model) {
  sw_memory_report bytes = SW_MEMORY_REPORT_INIT;
  check(sw_engine_memory(model->engine, &bytes));
  const double mib = 1 << 20;
  printf(
      "Memory per rank: %.1f MiB of weights, %.1f of gradients, %.1f of optimizer state, "
      "%.1f of buffers\n",
      (double)bytes.weights / mib, (double)bytes.gradients / mib, (double)bytes.optimizer / mib,
      (double)bytes.buffers / mib);
}

/* Squaring the odds halves the temperature. */
static unsigned char draw(const float* odds) {
  float total = 0;
  for (int byte = 0; byte < kVocabulary; ++byte) total += odds[byte] * odds[byte];
  float left = total * random_fraction();
  int byte = 0;
  while (byte + 1 < kVocabulary && (left -= odds[byte] * odds[byte]) >= 0) ++byte;
  return (unsigned char)byte;
}

/* A forward pass needs every rank, though only one speaks. */
static void print_sample(Model* model, Example example, int bytes, int speaks) {
  if (speaks) printf("\nA sample:\n\n");
  for (int i = 0; i < bytes; ++i) {
    float odds[kVocabulary];
    ops_copy(odds, model_forward(model, &example, 1), sizeof odds);
    const unsigned char byte = draw(odds);
    if (speaks) putchar(byte >= ' ' || byte == '\n' ? byte : ' ');
    memmove(example.context, example.context + 1, kContext - 1);
    example.context[kContext - 1] = byte;
  }
  if (speaks) putchar('\n');
}

int main(int argc, char** argv) {
  if (argc == 0) usage();
  const Settings settings = read_settings(argv);
  const sw_dtype dtype = dtype_of(settings.precision);
  sw_comm_options comm_options = SW_COMM_OPTIONS_INIT;
  comm_options.device = ops_device();
  comm_options.lightweight = 1; /* The engine does the heavy work. */
  sw_comm* comm = NULL;
  check(sw_comm_create(&comm_options, &comm));
  ops_start(comm);
  const int speaks = sw_comm_rank(comm) == 0;
  Data data = read_data(settings.path, comm);

  sw_optimizer groups[2] = {SW_ADAMW_INIT, SW_ADAMW_INIT};
  groups[1].weight_decay = 0;
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = settings.stage;
  options.bucket_bytes = 1100 << 10; /* About a layer. */
  options.groups = groups;
  options.group_count = 2;
  const sw_scaler scaler = SW_SCALER_INIT;
  if (dtype == SW_F16) options.scaler = &scaler; /* Small gradients would round to zero. */
  static Model model;
  model_create(&model, comm, dtype, &options);

  if (speaks) {
    printf("Training %zu parameters on %zu bytes of %s: %d ranks, stage %d, %s\n",
           model.param_count, data.length, settings.path, sw_comm_size(comm), settings.stage,
           settings.precision);
  }
  if (train(&model, comm, &data, groups, &settings)) {
    if (speaks) print_memory(&model);
    print_sample(&model, next_example(&data), settings.sample_bytes, speaks);
  }

  model_destroy(&model);
  sw_sampler_destroy(data.sampler);
  sw_comm_destroy(comm);
  free(data.text);
  return 0;
}
