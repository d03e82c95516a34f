// Times, traces and profiler ranges.
#include <atomic>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "comm/shm/group.hpp"
#include "tests/engine/layers.hpp"

namespace shardwise::test {
namespace {

using Profile = OnEachDevice;
RUN_ON_EACH_DEVICE(Profile);

struct Span {
  double start;
  double end;
};

std::multimap<std::string, Span> read_trace(sw_engine* engine) {
  const std::string path = cat(testing::TempDir(), "a \"trace\" é ", getpid(), ".json");
  sw::check(sw_engine_write_trace(engine, path.c_str()));
  const nlohmann::json trace = nlohmann::json::parse(std::ifstream(path));
  std::filesystem::remove(path);
  std::multimap<std::string, Span> spans;
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    const auto start = event.at("ts").get<double>();
    spans.emplace(event.at("name"), Span{start, start + event.at("dur").get<double>()});
  }
  return spans;
}

bool overlap(const std::multimap<std::string, Span>& spans, const char* first, const char* second) {
  for (const auto& [a_name, a] : spans) {
    for (const auto& [b_name, b] : spans) {
      if (a_name == first && b_name == second && a.start < b.end && b.start < a.end) return true;
    }
  }
  return false;
}

// A unit's compute here lasts until the engine has done all that it had queued, so the overlap does
// not hang on timing. Rank 1 lets rank 0 get there first.
TEST_P(Profile, ShowsCommunicationDuringCompute) {
  const auto computing = make_visible_to_ranks<std::atomic<int>>();
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    Layers layers(rank, "zero3", 4, 1000);
    layers.create(comm);
    layers.step();
    sw::check(sw_engine_profile(layers, 1));
    int turn = 0;
    layers.step([&](size_t, sw_pass) {
      layers.stream.sync();
      // Rank 1 is then a unit behind, so rank 0's last reduction is still waiting.
      ++turn;
      if (rank.rank == 0) *computing = turn;
      if (rank.rank == 0 && turn < 8) sw::check(sw_engine_wait(layers, nullptr));
      while (rank.rank == 1 && *computing < std::min(turn + 1, 8)) std::this_thread::yield();
    });
    const auto spans = read_trace(layers);
    if (rank.rank == 1) return;
    // A gather waits for no other rank, so it may even be done before the compute begins.
    EXPECT_LE(spans.lower_bound("gather 2")->second.end, spans.find("forward 1")->second.end);
    EXPECT_LE(std::prev(spans.upper_bound("gather 1"))->second.end,
              spans.find("backward 2")->second.end);
    EXPECT_EQ(spans.count("gather 1"), 2);
    EXPECT_TRUE(overlap(spans, "backward 2", "reduce 3"));
    EXPECT_FALSE(overlap(spans, "forward 1", "gather 1"));
    EXPECT_FALSE(overlap(spans, "backward 2", "reduce 2"));
  });
}

TEST_P(Profile, TimesEachPhaseOnlyWhileItIsOn) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    Layers layers(rank, "zero3_min_memory", 2, 1024);
    layers.create(comm);
    layers.step();
    EXPECT_EQ(layers.phase(SW_PHASE_GATHER).seconds, 0);
    EXPECT_TRUE(read_trace(layers).empty());
    sw::check(sw_engine_profile(layers, 1));
    layers.step();

    const auto spans = read_trace(layers);
    const std::vector<std::pair<std::string, uint64_t>> counts = {{"forward", 2},
                                                                  {"backward", 2},
                                                                  {"gather", 4},
                                                                  {"reduce", 2},
                                                                  {"norm", 1},
                                                                  {"update", 2},
                                                                  {"offload", on_host() ? 0 : 4}};
    for (size_t phase = 0; phase < counts.size(); ++phase) {
      const auto& [name, count] = counts[phase];
      double traced = 0;
      for (const auto& [title, span] : spans)
        traced += title.starts_with(name) ? span.end - span.start : 0;
      const sw_phase_report report = layers.phase(static_cast<sw_phase>(phase));
      EXPECT_EQ(report.count, 2 * count) << name;
      EXPECT_EQ(report.seconds > 0, count > 0) << name;
      EXPECT_NEAR(report.seconds * 1e6, traced, 1e-3) << name;
    }
    EXPECT_EQ(layers.phase(SW_PHASE_OFFLOAD).bytes, on_host() ? 0 : 2 * 1024 * (4 + 2));
    EXPECT_TRUE(fails(sw_engine_write_trace(layers, "/no/such/folder"), SW_ERROR_FILE,
                      {"/no/such/folder", "No such file"}));
  });
}

#ifdef NVTX_PRINTER
TEST_P(Profile, MarksNvtxRangesOnCuda) {
  run_ranks({device(), 1}, [](const Rank& rank) {
    setenv("NVTX_INJECTION64_PATH", NVTX_PRINTER, 1);
    const sw::Comm comm = rank.connect();
    Layers layers(rank, "ddp", 1, 1);
    layers.create(comm.get());
    testing::internal::CaptureStdout();
    layers.step();
    EXPECT_EQ(testing::internal::GetCapturedStdout(),
              on_host()
                  ? ""
                  : "start 1: shardwise forward 0\nend 1\n"
                    "start 2: shardwise backward 0\nstart 3: shardwise reduce 0\nend 3\nend 2\n"
                    "start 4: shardwise norm\nend 4\nstart 5: shardwise update 0\nend 5\n");
  });
}
#endif

}  // namespace
}  // namespace shardwise::test
