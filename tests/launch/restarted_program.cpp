// A small training in which every step depends on all before it, and on the number of ranks.
//
//     restarted_program train FOLDER        resumes, and takes snapshots until FOLDER.finish exists
//     restarted_program replay FOLDER STEP  loads the checkpoint FOLDER, if there is one, trains up
//     to
//                                           STEP and saves there, with no snapshot
//
// Rank 0 prints what happens. TICK is the microseconds that a step takes at least.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <iostream>

#include "shardwise/shardwise.hpp"

namespace {

constexpr int64_t kCount = 50'000;

struct Training {
  void step() {
    sw::check(sw_engine_acquire(engine.get(), 0, SW_BACKWARD, nullptr, nullptr, nullptr));
    std::vector<float> gradient(kCount);
    const float* values = weights();
    for (int64_t i = 0; i < kCount; ++i) {
      gradient[i] = values[(i + rank) % kCount] - static_cast<float>((i + steps * (rank + 1)) % 17);
    }
    sw::check(sw_engine_add_grad(engine.get(), 0, gradient.data(), SW_F32, nullptr));
    sw::check(sw_engine_release(engine.get(), 0, SW_BACKWARD, nullptr));
    sw::check(sw_engine_backward_end(engine.get(), nullptr));
    sw::check(sw_engine_step(engine.get(), nullptr, nullptr));
    sw::check(sw_engine_wait(engine.get(), nullptr));
    ++steps;
  }

  const float* weights() const {
    void* data = nullptr;
    sw::check(sw_engine_weights(engine.get(), 0, &data));
    return static_cast<const float*>(data);
  }

  void read_steps(sw_checkpoint* state) {
    const void* data = nullptr;
    size_t bytes = 0;
    sw::check(sw_checkpoint_blob(state, "steps", SW_SHARED, &data, &bytes));
    std::memcpy(&steps, data, sizeof steps);
  }

  void say(const std::string& event) const {
    if (rank == 0) std::cout << event + " " + std::to_string(steps) + "\n" << std::flush;
  }

  void say_weights() const {
    const std::string_view bytes(reinterpret_cast<const char*>(weights()), kCount * sizeof(float));
    say("weights " + std::to_string(std::hash<std::string_view>()(bytes)));
  }

  sw::Comm comm = sw::make_comm();
  int rank = sw_comm_rank(comm.get());
  sw::Engine engine = sw::make_engine(
      comm.get(), {{"w", SW_F32, 1, &kCount, nullptr, 0, 0, nullptr, SW_TRAINED, 0}});
  int64_t steps = 0;
  sw_blob blob{"steps", &steps, sizeof steps, 0, 0};
};

sw_save_options with_steps(const Training& training) {
  sw_save_options options = SW_SAVE_OPTIONS_INIT;
  options.blobs = &training.blob;
  options.blob_count = 1;
  return options;
}

void train(const std::string& folder) {
  Training t;
  sw_checkpoint* state = nullptr;
  sw::check(sw_resume(t.engine.get(), folder.c_str(), nullptr, &state, nullptr));
  if (const sw::Checkpoint resumed{state}) t.read_steps(state);
  t.say("resumed " + std::to_string(sw_comm_size(t.comm.get())));
  const char* tick = std::getenv("TICK");
  const sw_save_options options = with_steps(t);
  for (int finishes = 0, stops = 0; finishes == 0; usleep(tick != nullptr ? std::stoi(tick) : 0)) {
    t.step();
    t.say("stepped");
    sw::check(sw_snapshot(t.engine.get(), folder.c_str(), &options, nullptr, nullptr));
    sw::check(sw_should_stop(t.comm.get(), &stops));
    if (stops != 0) return t.say("stopped");
    finishes = std::filesystem::exists(folder + ".finish") ? 1 : 0;
    sw::check(sw_all_reduce(&finishes, &finishes, 1, SW_I32, SW_OP_MAX, t.comm.get(), nullptr));
  }
  t.say_weights();
}

void replay(const std::string& folder, int64_t last) {
  Training t;
  if (std::filesystem::exists(folder)) {
    sw::check(sw_checkpoint_load(t.engine.get(), folder.c_str(), nullptr, nullptr, nullptr));
    t.read_steps(sw::open_checkpoint(folder.c_str()).get());
  }
  sw::check(sw_barrier(t.comm.get(), nullptr));
  while (t.steps < last) t.step();
  const sw_save_options options = with_steps(t);
  sw::check(sw_checkpoint_save(t.engine.get(), folder.c_str(), &options, nullptr));
  t.say_weights();
}

}  // namespace

int main(int argc, char** argv) try {
  argc == 4 ? replay(argv[2], std::stoll(argv[3])) : train(argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
