// Fits a linear model on GPUs, one rank on each:
//
//     shardwise run -n 2 -- train_cuda
//
// A step only queues work. The host waits for the GPU when it prints, and not otherwise.
#include <cstdio>
#include <shardwise/shardwise.hpp>

constexpr int kFeatures = 64;
constexpr int kBatch = 64;
constexpr int kSteps = 60;

// The data set: a hash of the sample and the feature, between -1 and 1.
__device__ float input(unsigned sample, unsigned feature) {
  unsigned x = (sample * kFeatures + feature) * 0x9E3779B9U;
  x = (x ^ x >> 15) * 0x85EBCA6BU;
  return static_cast<float>((x ^ x >> 13) & 0xFFFF) / 0x8000 - 1;
}

// A thread for each sample. The weights to find are 1, -1, 1, and so on.
__global__ void forward(const float* weights, unsigned first, float* errors, float* loss) {
  float error = 0;
  for (int f = 0; f < kFeatures; ++f) {
    error += (weights[f] - (f % 2 == 0 ? 1.0F : -1.0F)) * input(first + threadIdx.x, f);
  }
  errors[threadIdx.x] = error;
  atomicAdd(loss, error * error / kBatch);
}

// A thread for each feature.
__global__ void backward(const float* errors, unsigned first, float* gradient) {
  for (int s = 0; s < kBatch; ++s) {
    gradient[threadIdx.x] += 2 * errors[s] * input(first + s, threadIdx.x) / kBatch;
  }
}

void check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

// Returns the last loss.
float train() {
  sw_comm_options comm_options = SW_COMM_OPTIONS_INIT;
  comm_options.device = SW_DEVICE_CUDA;
  const sw::Comm comm = sw::make_comm(&comm_options);
  const int rank = sw_comm_rank(comm.get());
  check(cudaSetDevice(sw_comm_device_index(comm.get())));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  void* scratch = nullptr;
  sw::check(sw_comm_alloc(comm.get(), (kBatch + 1) * sizeof(float), &scratch));
  float* errors = static_cast<float*>(scratch);
  float* loss = errors + kBatch;

  const int64_t shape = kFeatures;
  sw_param param{};
  param.name = "weights";
  param.dtype = SW_F32;
  param.ndim = 1;
  param.shape = &shape;
  const sw::Engine engine = sw::make_engine(comm.get(), {param});
  void* weights = nullptr;
  sw::check(sw_engine_weights(engine.get(), 0, &weights));
  sw_optimizer optimizer = SW_ADAMW_INIT;
  optimizer.beta1 = 0.5;
  sw_clipping clipping = SW_CLIPPING_INIT;
  clipping.max_norm = 1;

  float mean_loss = 0;
  for (int step = 0; step < kSteps; ++step) {
    const unsigned first = (step * sw_comm_size(comm.get()) + rank) * kBatch;
    check(cudaMemsetAsync(loss, 0, sizeof *loss, stream));
    forward<<<1, kBatch, 0, stream>>>(static_cast<const float*>(weights), first, errors, loss);
    void* gradient = nullptr;
    sw::check(sw_engine_grad_buffer(engine.get(), 0, &gradient, nullptr, stream));
    backward<<<1, kFeatures, 0, stream>>>(errors, first, static_cast<float*>(gradient));
    sw::check(sw_engine_backward_end(engine.get(), stream));
    optimizer.lr = 0.1 * (kSteps - step) / kSteps;
    sw::check(sw_engine_set_optimizer(engine.get(), 0, &optimizer));
    sw::check(sw_engine_step(engine.get(), &clipping, stream));

    if (step % 10 != 0 && step + 1 < kSteps) continue;
    sw::check(sw_engine_wait(engine.get(), nullptr));
    sw::check(sw_all_reduce(loss, loss, 1, SW_F32, SW_OP_AVG, comm.get(), stream));
    sw::check(sw_comm_wait(comm.get()));
    check(cudaMemcpy(&mean_loss, loss, sizeof mean_loss, cudaMemcpyDeviceToHost));
    if (rank == 0) std::printf("step %2d   loss %.5f\n", step, mean_loss);
  }
  check(cudaStreamDestroy(stream));
  return mean_loss;
}

int main() {
  try {
    if (train() < 0.01) return 0;
    std::fputs("train_cuda: the model did not converge\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train_cuda: %s\n", error.what());
  }
  return 1;
}
