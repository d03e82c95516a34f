// Every function meets arguments that are wrong, and calls that are out of order.
#include <random>
#include <regex>
#include <set>

#include "tests/api/functions.hpp"

namespace shardwise::test {
namespace {

// In a process of its own, which may initialize CUDA.
void with_folder(const std::function<void(const fs::path&)>& body) {
  const Scratch scratch;
  run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
    World::save(scratch);
    body(scratch);
  });
}

bool is_survived(sw_status status) { return status < SW_ERROR_MISMATCH; }

TEST(EveryFunction, OfTheHeadersIsTried) {
  std::set<std::string> declared;
  std::set<std::string> tried;
  for (const fs::path& header : files_in(HEADERS)) {
    const std::string text = contents(header);
    const std::regex declaration(R"(\nSW_API [^(]*\b(sw_\w+)\()");
    for (std::sregex_iterator match(text.begin(), text.end(), declaration), end; match != end;
         ++match) {
      declared.insert((*match)[1]);
    }
  }
  for (const Function& function : all_functions()) tried.insert(function.name);
  EXPECT_EQ(tried, declared);
}

struct Harm {
  const char* name;
  Word word;
  bool must_be_refused;
};

std::vector<Harm> harms(const Word& word, char rule) {
  const auto with = [&](uint64_t bits, double real = 0) { return Word{word.kind, bits, 0, real}; };
  const bool is_strict = rule == '.';
  const Harm null{"NULL or 0", with(0), is_strict && word.kind <= Word::kFunction};
  if (rule == '!' || word.kind == Word::kFunction) return {null};
  if (word.kind == Word::kReal) {
    return {null,
            {"huge", with(0, HUGE_VAL), is_strict},
            {"negative", with(0, -1), false},
            {"NaN", with(0, NAN), true}};
  }
  if (word.kind <= Word::kAddress) {
    return {null, {"misaligned", with(word.bits + 1), word.kind == Word::kPointer}};
  }
  const Harm huge{"huge", with(word.largest), is_strict};
  if (word.kind == Word::kUnsigned) return {null, huge};
  return {null, huge, {"negative", with(UINT64_MAX - 1), is_strict}};
}

// The others come from the world, which is then still fit for the call as it was meant.
void try_harming(const Function& function, size_t argument, const fs::path& folder) {
  for (size_t number = 0; true; ++number) {
    World world(folder);
    const Call call = function.prepare(world);
    const std::vector<Harm> all = harms(call.words[argument], function.rules.at(argument));
    if (number == all.size()) return;
    SCOPED_TRACE("argument " + std::to_string(argument) + " is " + all[number].name);
    std::vector<Word> words = call.words;
    words[argument] = all[number].word;
    const sw_status status = call.make(words);
    EXPECT_TRUE(is_survived(status)) << sw_last_error();
    EXPECT_TRUE(!all[number].must_be_refused || status > SW_PENDING);
    if (status <= SW_PENDING) continue;
    EXPECT_STRNE(sw_last_error(), "");
    EXPECT_EQ(call.make(call.words), function.status) << sw_last_error();
  }
}

TEST(EveryFunction, RefusesOrSurvivesNullZeroHugeAndMisalignedArguments) {
  for (const Function& function : all_functions()) {
    SCOPED_TRACE(function.name);
    with_folder([&](const fs::path& folder) {
      {
        World world(folder);
        const Call call = function.prepare(world);
        ASSERT_EQ(call.words.size(), function.rules.size());
        ASSERT_EQ(call.make(call.words), function.status) << sw_last_error();
      }
      for (size_t i = 0; i < function.rules.size(); ++i) try_harming(function, i, folder);
    });
  }
}

TEST(EveryFunction, LeavesItsHandleUsableInAnyOrder) {
  std::vector<Function> functions = all_functions();
  // The first would keep the second from forking.
  std::erase_if(functions, [](const Function& f) { return f.name == "sw_info"; });
  // These two are meant to keep later calls from running.
  std::erase_if(functions, [](const Function& f) {
    return f.name == "sw_comm_abort" || f.name == "sw_group_start";
  });
  with_folder([&](const fs::path& folder) {
    std::set<sw_status> seen;
    for (int seed = 0; seed < 24; ++seed) {
      std::mt19937 random(seed);
      std::shuffle(functions.begin(), functions.end(), random);
      World world(folder, seed % 4);
      for (const Function& function : functions) {
        // After a shutdown there is no call to make a future of.
        if (function.name == "sw_rpc_future_destroy") continue;
        const Call call = function.prepare(world);
        const sw_status status = call.make(call.words);
        EXPECT_TRUE(is_survived(status))
            << seed << ", " << function.name << ": " << sw_last_error();
        seen.insert(status);
      }
      EXPECT_EQ(sw_engine_wait(world.engine(), nullptr), SW_OK) << sw_last_error();
    }
    EXPECT_TRUE(seen.contains(SW_ERROR_ORDER));
  });
}

TEST(Handles, OutliveBeingDestroyedFromTheirOwnCallbacks) {
  const sw::HostStream stream = sw::make_host_stream();
  sw::check(sw_stream_enqueue(sw_stream_destroy, stream.get(), stream.get()));
  EXPECT_EQ(sw_stream_wait(stream.get(), HUGE_VAL), SW_OK);

  const auto quit = [](void* /*context*/, const sw_rpc_request* request, sw_bytes* reply) {
    sw_rpc_destroy(request->rpc);
    sw::append(reply, sw_last_error());
    return 0;
  };
  const sw::Rpc rpc = sw::make_rpc(sw::make_comm().get(), {{"quit", quit, nullptr}});
  const auto reply = sw::make<sw::Bytes>(sw_rpc_call, rpc.get(), "worker0", "quit", "", 0, 0);
  EXPECT_EQ(sw::view(reply.get()), "a handler cannot destroy its worker");
}

// As in a program that was compiled against a later release.
template <class T>
struct Grown {
  T known;
  uint64_t later;
};

TEST(Structs, MayBeLargerIfWhatTheyAddIsZero) {
  Grown<sw_sampler_options> options{{}, 7};
  sw::check(sw_defaults("SW_SAMPLER_OPTIONS_INIT", &options, sizeof options));
  EXPECT_EQ(options.known.struct_size, sizeof options);
  EXPECT_EQ(options.known.shuffle, SW_SHUFFLE_TORCH);
  const sw::Sampler sampler = sw::make_sampler(5, 0, 2, &options.known);

  Grown<sw_sampler_lengths> lengths{{sizeof lengths, 0, 0, 0, 0, 0}, 0};
  sw::check(sw_sampler_measure(sampler.get(), &lengths.known));
  EXPECT_EQ(lengths.known.samples, 3);
  EXPECT_EQ(lengths.known.struct_size, sizeof lengths);

  options.later = 1;
  sw_sampler* other = nullptr;
  EXPECT_TRUE(fails(sw_sampler_create(5, 0, 2, &options.known, &other), SW_ERROR_ARGUMENT,
                    {"later Shardwise"}));

  std::array<Grown<sw_tensor>, 2> tensors = {
      {{{nullptr, 1, SW_F32, 0}, 0}, {{nullptr, 1, SW_F16, 0}, 0}}};
  std::array<size_t, 2> buckets{};
  size_t count = 0;
  const auto assign = [&] {
    return sw_assign_buckets(&tensors[0].known, 2, sizeof tensors[0], 99, buckets.data(), &count);
  };
  sw::check(assign());
  EXPECT_EQ(count, 2);
  tensors[1].later = 1;
  EXPECT_TRUE(fails(assign(), SW_ERROR_ARGUMENT, {"tensors[1]", "later Shardwise"}));
}

TEST(Structs, HaveTheirDefaultsByTheNameOfEveryMacro) {
  int macros = 0;
  for (const fs::path& header : files_in(HEADERS)) {
    const std::string text = contents(header);
    const std::regex macro(R"(#define (SW_\w+_INIT))");
    for (std::sregex_iterator match(text.begin(), text.end(), macro), end; match != end; ++match) {
      std::array<size_t, 64> room{};
      EXPECT_EQ(sw_defaults(match->str(1).c_str(), room.data(), sizeof room), SW_OK)
          << match->str(1);
      ++macros;
    }
  }
  EXPECT_GT(macros, 20);
  sw_optimizer adam{};
  sw::check(sw_defaults("SW_ADAM_INIT", &adam, sizeof adam));
  EXPECT_TRUE(adam.algorithm == SW_ADAM && adam.lr == 1e-3 && adam.beta2 == 0.999);
  sw_save_options saving = SW_SAVE_OPTIONS_INIT;
  sw::check(sw_defaults("SW_SAVE_OPTIONS_INIT", &saving, sizeof saving));
  EXPECT_EQ(saving.blob_stride, 0);
  EXPECT_EQ(saving.buffer_stride, 0);
  sw_load_options loading = SW_LOAD_OPTIONS_INIT;
  sw::check(sw_defaults("SW_LOAD_OPTIONS_INIT", &loading, sizeof loading));
  EXPECT_EQ(loading.rename_stride, 0);
  EXPECT_TRUE(
      fails(sw_defaults("SW_LAMB_INIT", &adam, sizeof adam), SW_ERROR_ARGUMENT, {"SW_LAMB"}));
}

auto fields_of(const sw_optimizer& o) {
  return std::tuple(o.struct_size, o.algorithm, o.nesterov, o.lr, o.weight_decay, o.beta1, o.beta2,
                    o.eps, o.momentum, o.dampening);
}

auto settings_of(const sw_engine* engine, size_t group) {
  sw_optimizer settings = SW_ADAMW_INIT;
  sw::check(sw_engine_get_optimizer(engine, group, &settings));
  return fields_of(settings);
}

TEST(GroupSettings, AreThoseGivenAtCreationWithoutWhatTheAlgorithmIgnores) {
  constexpr size_t kSize = sizeof(sw_optimizer);
  const std::array<sw_optimizer, 4> given = {{
      {kSize, SW_ADAM, 0, 0.5, 0.25, 0.75, 0.875, 0.125, 0, 0},
      {kSize, SW_SGD, 0, 0.5, 0.25, 0.9, 0.999, 1e-8, 0.75, 0.125},
      {kSize, SW_SGD, 1, 0.5, 0, 0, 0, 0, 0.75, 0},
      {kSize, SW_EXTERNAL, 0, 0.5, 0, 0, 0, 0, 0, 0},
  }};
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.groups = given.data();
  options.group_count = given.size();
  World world({});
  const sw::Engine engine = sw::make_engine(world.comm(), {*world.param()}, &options);

  EXPECT_EQ(settings_of(engine.get(), 0), fields_of(given[0]));
  EXPECT_EQ(settings_of(engine.get(), 1),
            fields_of({kSize, SW_SGD, 0, 0.5, 0.25, 0, 0, 0, 0.75, 0.125}));
  EXPECT_EQ(settings_of(engine.get(), 2), fields_of(given[2]));
  EXPECT_EQ(settings_of(engine.get(), 3), fields_of(SW_EXTERNAL_INIT));

  sw_optimizer settings = SW_SGD_INIT;
  EXPECT_TRUE(fails(sw_engine_get_optimizer(engine.get(), 4, &settings), SW_ERROR_ARGUMENT,
                    {"no group 4", "has 4"}));
  EXPECT_EQ(fields_of(settings), fields_of(SW_SGD_INIT));
}

TEST(GroupSettings, FollowAChangeAndALoad) {
  const Scratch folder;
  World::save(folder);
  World world(folder);
  sw_optimizer changed = SW_SGD_INIT;
  sw::check(sw_engine_get_optimizer(world.engine(), 0, &changed));
  changed.lr = 0.5;
  sw::check(sw_engine_set_optimizer(world.engine(), 0, &changed));
  sw_optimizer expected = SW_ADAMW_INIT;
  expected.lr = 0.5;
  EXPECT_EQ(settings_of(world.engine(), 0), fields_of(expected));

  sw::check(sw_checkpoint_load(world.engine(), world.path("saved"), nullptr, nullptr, nullptr));
  EXPECT_EQ(settings_of(world.engine(), 0), fields_of(SW_ADAMW_INIT));
}

TEST(GroupSettings, FillALargerStructAndRefuseOneWithoutItsSize) {
  World world({});
  Grown<sw_optimizer> grown{};
  const auto get = [&] { return sw_engine_get_optimizer(world.engine(), 0, &grown.known); };
  EXPECT_TRUE(fails(get(), SW_ERROR_ARGUMENT, {"struct_size of 0"}));
  grown.known.struct_size = sizeof grown;
  sw::check(get());
  EXPECT_EQ(grown.known.struct_size, sizeof grown);
  EXPECT_EQ(grown.known.weight_decay, 0.01);
  EXPECT_EQ(grown.later, 0);
}

}  // namespace
}  // namespace shardwise::test
