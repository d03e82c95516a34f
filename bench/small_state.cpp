// The update of GPT-2 small with 8-bit state, taking turns with that of fp32 state, on one thread
// and on all.
#include <cstdio>
#include <thread>

#include "record.hpp"
#include "timed_update.hpp"

int main() try {
  using namespace shardwise::bench;
  for (const unsigned threads : {1U, std::thread::hardware_concurrency()}) {
    setenv("SHARDWISE_THREADS", std::to_string(threads).c_str(), 1);
    const sw::Comm comm = sw::make_comm();
    for (const sw_dtype dtype : kTypes) {
      const auto [narrow, wide] = race_updates(comm.get(), kHost, gpt2_counts(), dtype, 9);
      std::printf("%s on %u threads: %.1f ms in 8 bits, %.1f ms in 32\n", name_of(dtype), threads,
                  1e3 * median(narrow), 1e3 * median(wide));
      record("small_state", {{"dtype", name_of(dtype)}, {"threads", threads}},
             {{"Shardwise", narrow}, {"fp32 state", wide}});
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "small_state_bench: %s\n", error.what());
  return 1;
}
