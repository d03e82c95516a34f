// Every function meets an allocation that fails, on any thread.
#include <atomic>

#include "tests/api/functions.hpp"

namespace {

// The allocation that brings this to 0 fails.
std::atomic<long> countdown = 0;
std::atomic<bool> spares_json = false;

}  // namespace

void* operator new(size_t bytes) {
  // nlohmann/json's destructor allocates a list of its 16-byte values, and cannot throw.
  const bool counts = countdown > 0 && !(spares_json && bytes % sizeof(nlohmann::json) == 0);
  void* memory = counts && --countdown == 0 ? nullptr : std::malloc(std::max<size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(std::max<size_t>(bytes, 1));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace shardwise::test {
namespace {

// Each of the first allocations, and then ever fewer.
long after(long allocation) { return allocation + 1 + allocation / 40; }

TEST(AFailedAllocation, IsAnErrorOfAnyFunctionAndNoCrash) {
  const auto refusals = make_visible_to_ranks<int>();
  for (const Function& function : all_functions()) {
    SCOPED_TRACE(function.name);
    const Scratch scratch;
    run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
      World::save(scratch);
      spares_json = function.name.starts_with("sw_checkpoint");
      for (long allocation = 1; !testing::Test::HasFailure(); allocation = after(allocation)) {
        World world(scratch);
        const Call call = function.prepare(world);
        std::vector<Word> impatient = call.words;  // A message that is lost ends in a timeout.
        for (Word& word : impatient)
          word.real = function.name.starts_with("sw_rpc") ? 0.1 : word.real;
        countdown = allocation;
        const sw_status status = call.make(impatient);
        if (countdown.exchange(0) > 0) return;
        // A queue's thread, a handler or a worker may have been the one.
        if (status == function.status || status == SW_PENDING || status >= SW_ERROR_WORKER)
          continue;
        ++*refusals;
        EXPECT_TRUE(fails(status, SW_ERROR_MEMORY, {"memory"})) << allocation;
        EXPECT_EQ(call.make(call.words), function.status) << allocation << ": " << sw_last_error();
      }
    });
  }
  EXPECT_GT(*refusals, 500);
}

TEST(AFailedAllocation, LosesNoReplyThatHasCome) {
  const Scratch scratch;
  run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
    for (long allocation = 1;; ++allocation) {
      World world(scratch);
      const auto future =
          sw::make<sw::RpcFuture>(sw_rpc_start, world.rpc(), "w", "echo", "hi", 2, 0);
      sw::check(sw_rpc_shutdown(world.rpc(), 0));  // It waits for the reply.
      sw_bytes* reply = nullptr;
      countdown = allocation;
      const sw_status status = sw_rpc_wait(future.get(), 0, &reply);
      const bool was_spared = countdown.exchange(0) > 0;
      if (status != SW_OK) sw::check(sw_rpc_wait(future.get(), 0, &reply));
      EXPECT_EQ(sw::view(sw::Bytes(reply).get()), "hi") << allocation;
      if (was_spared) return;
    }
  });
}

// Returns the first error.
sw_status train(const Rank& rank, const sw_param& param) {
  sw_comm* comm = nullptr;
  sw_engine* engine = nullptr;
  const float grad = 1;
  sw_status status = sw_comm_create(&rank.options, &comm);
  if (status == SW_OK) status = sw_engine_create(comm, &param, 1, sizeof param, nullptr, &engine);
  if (status == SW_OK) status = sw_engine_add_grad(engine, 0, &grad, SW_F32, nullptr);
  if (status == SW_OK) status = sw_engine_backward_end(engine, nullptr);
  if (status == SW_OK) status = sw_engine_step(engine, nullptr, nullptr);
  if (status == SW_OK) status = sw_engine_wait(engine, nullptr);
  sw_engine_destroy(engine);
  sw_comm_destroy(comm);
  return status;
}

TEST(AFailedAllocation, OnOneRankLeavesNoOtherWaitingForGood) {
  const sw_param param{"w", SW_F32, 0, nullptr, nullptr, 0, 0, nullptr, SW_TRAINED, 0};
  for (const std::vector<int>& machines : {std::vector<int>{}, {0, 1}}) {
    const auto outcomes = make_visible_to_ranks<std::array<int, 2>>();
    auto& [errors, is_past_the_last] = *outcomes;
    for (long allocation = 1; is_past_the_last == 0 && !HasFailure();
         allocation += 1 + allocation / 2) {
      run_ranks({.timeout = 0.2, .machines = machines}, [&](const Rank& rank) {
        setenv("SHARDWISE_LOG", "off", 1);
        if (rank.rank == allocation % 2) countdown = allocation;
        const sw_status status = train(rank, param);
        if (rank.rank != allocation % 2) return;
        (*outcomes)[0] += status != SW_OK ? 1 : 0;
        (*outcomes)[1] = countdown.exchange(0) > 0 && status == SW_OK ? 1 : 0;
      });
    }
    EXPECT_GT(errors, 10);
  }
}

}  // namespace
}  // namespace shardwise::test
