// Files that are damaged, hostile, or only spelled differently.
#include <sys/stat.h>

#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using Damage = EngineTest;
RUN_ON_EACH_DEVICE(Damage);

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

std::string inspect(const fs::path& path) {
  const sw::Checkpoint checkpoint = sw::open_checkpoint(path.c_str());
  const char* text = nullptr;
  sw::check(sw_checkpoint_describe(checkpoint.get(), 1, &text));
  return text;
}

TEST(HostDamage, AnyFlippedBitThatChangesAValueAndAnyCutIsReported) {
  const Scratch scratch;
  save_one_step(scratch, 2, random_values(1, 70), 0.1);
  for (const fs::path& path : files_in(scratch)) {
    const std::string whole = contents(path);
    const bool is_json = path.filename() == kManifest;
    for (size_t at = 0; at < whole.size(); ++at) {
      for (int bit = is_json ? 0 : static_cast<int>(at % 8); bit < 8; bit += is_json ? 1 : 8) {
        std::string flipped = whole;
        flipped[at] = static_cast<char>(flipped[at] ^ 1 << bit);
        put(path, flipped);
        const sw_status status = verify(scratch);
        const bool is_same = is_json && status == SW_OK &&
                             nlohmann::json::parse(flipped) == nlohmann::json::parse(whole);
        ASSERT_TRUE(is_same || fails(status, SW_ERROR_FILE, {path.filename()}))
            << path << " " << at << sw_last_error();
      }
      if (is_json && at + 1 == whole.size()) continue;  // Only the end of the last line.
      put(path, whole.substr(0, at));
      ASSERT_TRUE(fails(verify(scratch), SW_ERROR_FILE, {path.filename()})) << at;
    }
    put(path, whole + "x");
    EXPECT_TRUE(fails(verify(scratch), SW_ERROR_FILE, {path.filename()}));
    put(path, whole);
  }
  EXPECT_EQ(verify(scratch), SW_OK);
}

TEST_P(Damage, MetMidwayStopsTheEngineUntilALoadSucceeds) {
  const Scratch scratch;
  for (const char* name : {"good", "flipped", "cut"})
    save_one_step(scratch / name, 2, Values(200, 5));
  const fs::path shard = files_in(scratch / "flipped")[1];
  TensorFile file(shard);
  ++file.bytes[file.start("moment2/w") + 9];
  put(shard, file.bytes);
  fs::resize_file(files_in(scratch / "cut")[1], file.bytes.size() - 1);

  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(200, 1)}}, {adamw(0, 0)});
    model.create(comm);
    const std::vector<std::string> words = {shard.filename(), "\"moment2/w\" is damaged"};
    EXPECT_TRUE(fails(load(model, scratch / "cut"), SW_ERROR_FILE, {"shard-00001", "cut short"}));
    EXPECT_TRUE(fails(load(model, scratch / "flipped"), SW_ERROR_FILE, words));
    model.backward({});
    model.step();
    EXPECT_TRUE(same(model.tensor(0, "master"), Values(200, 1)));

    const auto asks_for_a_load = [](sw_status status) {
      return fails(status, SW_ERROR_ORDER, {"\"w\"", "sw_checkpoint_load"});
    };
    for (const int weights_only : {1, 0}) {
      model.backward({Values(200, 1e6)});
      if (weights_only == 0) sw::check(sw_engine_norm(model, nullptr, model.stream));
      EXPECT_TRUE(fails(load(model, scratch / "flipped", loading(1, 0, /*verify_first=*/0)),
                        SW_ERROR_FILE, words));
      EXPECT_TRUE(asks_for_a_load(
          (weights_only == 0 ? sw_engine_update : sw_engine_step)(model, nullptr, nullptr)));
      EXPECT_TRUE(
          asks_for_a_load(sw_engine_acquire(model, 0, SW_FORWARD, nullptr, nullptr, nullptr)));
      if (weights_only == 0) {
        sw::check(sw_engine_skip(model, model.stream));
        EXPECT_TRUE(asks_for_a_load(save(model, scratch / "good")));
      }
      sw::check(load(model, scratch / "good", loading(1, weights_only)));
      model.backward({});
      EXPECT_EQ(model.step().norm, 0);
      EXPECT_TRUE(same(model.weights(0), Values(200, 5)));
      // Without the optimizer's state, what the failed load left of it is gone.
      EXPECT_TRUE(same(model.tensor(0, "moment1"), Values(200, weights_only == 1 ? 0 : 0.1F)));
    }
  });
}

TEST(Manifest, MayBeSpelledInOtherWays) {
  const Scratch scratch;
  save_one_step(scratch, 2, {1, 2}, 0.1);
  const std::string expected = inspect(scratch);
  const std::string text = contents(scratch / kManifest);
  const auto json = nlohmann::json::parse(text);
  for (const std::string& spelling :
       {"\xEF\xBB\xBF" + replaced(text, "\n", "\r\n"), json.dump(), json.dump(1, '\t') + "\n\n",
        replaced(replaced(replaced(text, ":0.0}", ":0}"), "1e-08", "0.00000001"), "\"w\"",
                 "\"\\u0077\"")}) {
    ASSERT_NE(spelling, text);
    put(scratch / kManifest, spelling);
    EXPECT_EQ(inspect(scratch / ""), expected);
  }
}

TEST(Manifest, ThatIsHostileIsRefusedWithTheCause) {
  const Scratch scratch;
  save_one_step(scratch, 2, {1, 2}, 0.1);
  const auto json = nlohmann::json::parse(contents(scratch / kManifest));
  const auto refuses = [&](const char* where, const nlohmann::json& value, const char* word) {
    nlohmann::json changed = json;
    changed[nlohmann::json::json_pointer(where)] = value;
    put(scratch / kManifest, changed.dump());
    return fails(verify(scratch), SW_ERROR_FILE, {kManifest, word});
  };
  EXPECT_TRUE(refuses("/version", 2, "use a newer"));
  EXPECT_TRUE(refuses("/generation", "../../../etc/pw", "hexadecimal"));
  EXPECT_TRUE(refuses("/parameters/0/shape", {1LL << 40, 1LL << 40}, "limit"));
  EXPECT_TRUE(refuses("/parameters/0/shape", std::vector(33, 1), "32 dimensions"));
  EXPECT_TRUE(refuses("/parameters/0/pieces/0/0", 2, "rank"));
  EXPECT_TRUE(refuses("/parameters/0/pieces/0/1", 1, "lack 1"));
  EXPECT_TRUE(refuses("/parameters/0/name", std::string(5000, 'w'), "4096"));
  EXPECT_TRUE(refuses("/files", std::vector(40'000, nlohmann::json::array()), "too many"));
  EXPECT_TRUE(refuses("/groups/0/lr", 0.2, "checksum"));
  put(scratch / kManifest, std::string(1'000'000, '['));
  EXPECT_TRUE(fails(verify(scratch), SW_ERROR_FILE, {"nesting"}));
  fs::resize_file(scratch / kManifest, size_t{1} << 36);
  EXPECT_TRUE(fails(verify(scratch), SW_ERROR_FILE, {"limit"}));
}

TEST(Shard, ThatIsALinkOrAPipeIsNotRead) {
  const Scratch scratch;
  save_one_step(scratch / "saved", 1, {1});
  const fs::path shard = files_in(scratch / "saved")[0];
  fs::rename(shard, scratch / "outside");
  mkfifo(shard.c_str(), 0600);
  EXPECT_TRUE(fails(verify(scratch / "saved"), SW_ERROR_FILE, {"not a regular file"}));
  fs::remove(shard);
  fs::create_symlink(scratch / "outside", shard);
  EXPECT_TRUE(fails(verify(scratch / "saved"), SW_ERROR_FILE, {"symbolic link"}));
  save_one_step(scratch / "saved", 1, {1});
  EXPECT_EQ(verify(scratch / "outside"), SW_OK);
}

TEST(Safetensors, ThatBreakTheFormatAreRefusedWithTheCause) {
  const Scratch scratch;
  const auto refuses = [&](const std::string& header, size_t data_bytes, const char* word) {
    put(scratch / "f", safetensors(header, std::string(data_bytes, '\0')));
    return fails(verify(scratch / "f"), SW_ERROR_FILE, {word});
  };
  const auto tensor = [](const std::string& name, const std::string& shape,
                         const std::string& offsets) {
    return "\"" + name + R"(":{"dtype":"F32","shape":[)" + shape + "],\"data_offsets\":[" +
           offsets + "]}";
  };
  const std::string first = "{" + tensor("a", "2", "0,8");
  EXPECT_TRUE(refuses(first + "}", 7, "cut short in tensor \"a\""));
  EXPECT_TRUE(refuses(first + "}", 9, "after its last"));
  EXPECT_TRUE(refuses(first + "," + tensor("b", "1", "4,8") + "}", 8, "overlap"));
  EXPECT_TRUE(refuses(first + "," + tensor("a", "1", "8,12") + "}", 12, "twice"));
  EXPECT_TRUE(refuses("{" + tensor("a", "3", "0,8") + "}", 8, "do not fit"));
  EXPECT_TRUE(refuses("{" + tensor("a", "4294967296,4294967296", "0,0") + "}", 0, "limit"));
  EXPECT_TRUE(refuses("{" + tensor("a", "-1", "0,8") + "}", 8, "the number -1"));
  EXPECT_TRUE(refuses("{" + tensor("a", std::string(100'000, '['), "0,8") + "}", 8, "a list"));
  EXPECT_TRUE(refuses(replaced(first, "F32", "F24") + "}", 8, "\"F24\""));
  EXPECT_TRUE(refuses(first, 8, "not valid JSON"));

  put(scratch / "outside.safetensors", safetensors(first + "}", "12345678"));
  fs::create_directory(scratch / "model");
  put(scratch / "model" / "i.json", R"({"weight_map":{"a":"../outside.safetensors"}})");
  EXPECT_TRUE(fails(verify(scratch / "model" / "i.json"), SW_ERROR_FILE, {"beside the index"}));
  put(scratch / "i.json", R"({"weight_map":{"b":"outside.safetensors"}})");
  EXPECT_TRUE(fails(verify(scratch / "i.json"), SW_ERROR_FILE, {"\"b\"", "no such tensor"}));
}

}  // namespace
}  // namespace shardwise::test
