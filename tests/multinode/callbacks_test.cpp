// A framework's own store and transport. Both are played here by files in a folder.
#include <list>

#include "core/text.hpp"
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

class Framework {
 public:
  Framework(fs::path folder, int rank) : folder_(std::move(folder)), rank_(rank) {}

  sw_store store{sizeof(sw_store), this,
                 [](void* self, const char* key, const void* value, size_t bytes) {
                   return of(self).write(key, value, bytes);
                 },
                 [](void* self, const char* key, void* value, size_t bytes) {
                   return of(self).read(key, value, bytes);
                 }};
  sw_transport transport{
      sizeof(sw_transport),
      this,
      [](void* self, const void* data, size_t bytes, int to, int tag, void** request) {
        *request = nullptr;
        of(self).sent[to] += bytes;
        EXPECT_TRUE(bytes > 0 && bytes <= 4 << 20);
        if (of(self).is_broken) return SW_ERROR_SYSTEM;
        return of(self).write(of(self).next_name(of(self).rank_, to, tag), data, bytes);
      },
      [](void* self, void* data, size_t bytes, int from, int tag, void** request) {
        *request = &of(self).receives.emplace_back(
            Receive{of(self).next_name(from, of(self).rank_, tag), data, bytes});
        return SW_OK;
      },
      [](void* self, void* request) {
        const auto* receive = static_cast<Receive*>(request);
        if (receive != nullptr && receive->bytes >= of(self).stalls_from) return SW_PENDING;
        return receive != nullptr ? of(self).read(receive->name, receive->data, receive->bytes)
                                  : SW_OK;
      },
      0,
      0};

  struct Receive {
    std::string name;
    void* data;
    size_t bytes;
  };
  std::list<Receive> receives;
  std::map<int, size_t> sent;
  bool is_broken = false;
  size_t stalls_from = SIZE_MAX;

 private:
  static Framework& of(void* self) { return *static_cast<Framework*>(self); }

  std::string next_name(int from, int to, int tag) {
    const std::string channel = cat(from, " ", to, " ", tag);
    return cat(channel, " ", counts_[channel]++);
  }
  fs::path path_of(std::string key) const {
    std::replace(key.begin(), key.end(), '/', '-');
    return folder_ / key;
  }
  sw_status write(const std::string& key, const void* data, size_t bytes) const {
    put(folder_ / cat(rank_), {static_cast<const char*>(data), bytes});
    fs::rename(folder_ / cat(rank_), path_of(key));
    return SW_OK;
  }
  sw_status read(const std::string& key, void* data, size_t bytes) const {
    if (!fs::exists(path_of(key))) return SW_PENDING;
    const std::string value = contents(path_of(key));
    EXPECT_EQ(value.size(), bytes);
    value.copy(static_cast<char*>(data), bytes);
    return SW_OK;
  }

  fs::path folder_;
  int rank_;
  std::map<std::string, int> counts_;
};

void with_framework(const Job& job, bool uses_store,
                    const std::function<void(Rank&, Framework&)>& body) {
  const Scratch folder;
  run_ranks(job, [&](Rank rank) {
    Framework framework(folder, rank.rank);
    rank.options.job = rank.options.master = nullptr;
    if (uses_store) rank.options.store = &framework.store;
    if (!uses_store) rank.options.transport = &framework.transport;
    body(rank, framework);
  });
}

sw_status sum(sw_comm* comm, std::vector<float>& values) {
  return sw_all_reduce(values.data(), values.data(), values.size(), SW_F32, SW_OP_SUM, comm,
                       nullptr);
}

void expect_to_train(const Rank& rank, sw_comm* comm) {
  for (const int stage : {0, 1, 2, 3}) {
    SmallModel model(rank, stage, {{"w", {0, 0, 0}}});
    model.create(comm);
    model.backward({Values(3, 2 * rank.rank)});
    sw::check(sw_engine_step(model, nullptr, model.stream));
    EXPECT_TRUE(same(model.weights(0), Values(3, 1 - rank.size)));
  }
}

using Store = OnEachDevice;
RUN_ON_EACH_DEVICE(Store);

TEST_P(Store, FormsJobAfterJobOnOneMachineOrSeveral) {
  for (const std::vector<int>& machines : {std::vector{0, 0, 0}, {0, 1, 0}}) {
    with_framework({.device = device(), .size = 3, .machines = machines}, true,
                   [](Rank& rank, Framework&) {
                     for (int again = 0; again < 3; ++again) rank.connect();
                     expect_to_train(rank, rank.connect().get());
                   });
  }
}

TEST(Callbacks, NameWhoNeverComes) {
  for (const bool uses_store : {true, false}) {
    with_framework({.size = 4, .timeout = 2}, uses_store, [](Rank& rank, Framework&) {
      sw_comm* comm = nullptr;
      if (rank.rank == 2) return;
      EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), SW_ERROR_TIMEOUT,
                        {"rank 2 of 4 did not join"}));
    });
  }
}

TEST(Callbacks, LetAJobFormThroughAStoreAfterAnAttemptThatOnlySomeMade) {
  const auto has_failed = make_visible_to_ranks<std::atomic<bool>>();
  with_framework({}, true, [&](Rank& rank, Framework&) {
    sw_comm_options hasty = rank.options;
    hasty.timeout = 0.05;
    sw_comm* comm = nullptr;
    if (rank.rank == 0) *has_failed = sw_comm_create(&hasty, &comm) == SW_ERROR_TIMEOUT;
    while (!*has_failed) usleep(1000);
    EXPECT_EQ(sw_barrier(rank.connect().get(), nullptr), SW_OK);
  });
}

TEST(Callbacks, AreRefusedIfIncompleteOrTooMany) {
  with_framework({.size = 1}, true, [](Rank& rank, Framework& framework) {
    sw_comm* comm = nullptr;
    rank.options.transport = &framework.transport;
    EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), SW_ERROR_ARGUMENT, {"only one of"}));
    framework.transport.test = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), SW_ERROR_ARGUMENT, {"test is NULL"}));
  });
}

TEST(Transport, CarriesTheEngineBetweenMachinesAndWithinOneOnlyIfAsked) {
  for (const int within : {0, 1}) {
    with_framework({.size = 3, .machines = {0, 1, 1}}, false,
                   [&](Rank& rank, Framework& framework) {
                     framework.transport.within_machines = within;
                     expect_to_train(rank, rank.connect().get());
                     if (rank.rank == 0) return;
                     EXPECT_GT(framework.sent[0], 1000);
                     EXPECT_EQ(framework.sent[3 - rank.rank] > 0, within != 0);
                   });
  }
}

// Flat, each rank would send the other machine its two slices twice: as many bytes as it has.
TEST(Transport, CarriesEachValueOnceForEachMachine) {
  with_framework({.size = 4, .machines = {0, 0, 1, 1}}, false,
                 [](Rank& rank, Framework& framework) {
                   const sw::Comm comm = rank.connect();
                   framework.sent.clear();
                   std::vector<float> values(1 << 20, 1);
                   sw::check(sum(comm.get(), values));
                   EXPECT_EQ(std::count(values.begin(), values.end(), 4), values.size());
                   size_t total = 0;
                   for (const auto& [peer, bytes] : framework.sent) total += bytes;
                   EXPECT_NEAR(total, values.size() * sizeof(float) * 0.5, 1000);
                 });
}

TEST(Transport, CarriesTheComparisonOfEightMachinesToThreeOthersEach) {
  with_framework({.size = 8, .machines = {0, 1, 2, 3, 4, 5, 6, 7}}, false,
                 [](Rank& rank, Framework& framework) {
                   const sw::Comm comm = rank.connect();
                   framework.sent.clear();
                   sw::check(sw_barrier(comm.get(), nullptr));
                   EXPECT_EQ(framework.sent.size(), 3);
                 });
}

TEST(Transport, FailsEveryRankIfItFailsOnOne) {
  with_framework({.size = 3, .timeout = 1e6, .machines = {0, 1, 1}}, false,
                 [](Rank& rank, Framework& framework) {
                   const sw::Comm comm = rank.connect();
                   framework.is_broken = rank.rank == 1;
                   std::vector<float> values(9);
                   EXPECT_TRUE(fails(sum(comm.get(), values), SW_ERROR_SYSTEM,
                                     {"rank 1 and rank 0", "send returned status"}));
                 });
}

TEST(Transport, MayFinishAnAbandonedMessageLaterWithoutHarm) {
  with_framework({.timeout = 3, .machines = {0, 1}}, false, [](Rank& rank, Framework& framework) {
    sw::Comm comm = rank.connect();
    framework.stalls_from = 100'000;
    std::vector<float> values(100'000, 1);
    EXPECT_TRUE(fails(sum(comm.get(), values), SW_ERROR_TIMEOUT, {"all_reduce"}));
    comm.reset();
    std::vector<char> reuse(4 << 20, 1);
    const Framework::Receive& late = framework.receives.back();
    std::fill_n(static_cast<char*>(late.data), late.bytes, 0);
    EXPECT_EQ(std::count(values.begin(), values.end(), 1), values.size());
    EXPECT_EQ(std::count(reuse.begin(), reuse.end(), 1), reuse.size());
  });
}

}  // namespace
}  // namespace shardwise::test
