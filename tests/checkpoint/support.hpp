// Folders and files for the tests, and the checkpoint calls in short.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "tests/engine/small_model.hpp"

namespace shardwise::test {

namespace fs = std::filesystem;

constexpr const char* kManifest = "shardwise-manifest.json";

// Its name has a space and an accent.
class Scratch : public fs::path {
 public:
  Scratch() {
    std::string pattern = testing::TempDir() + "shardwise é XXXXXX";
    assign(mkdtemp(pattern.data()));
  }
  ~Scratch() { fs::remove_all(*this); }
};

inline std::string contents(const fs::path& path) {
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

inline void put(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// In order, so a checkpoint's shards come by rank and then its manifest.
inline std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> paths(fs::directory_iterator(folder), {});
  std::sort(paths.begin(), paths.end());
  return paths;
}

inline std::string as_text(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::string safetensors(const std::string& header, const std::string& data) {
  return as_text(encode(SW_I64, {static_cast<double>(header.size())})) + header + data;
}

// A reader that shares nothing with the library's.
struct TensorFile {
  explicit TensorFile(const fs::path& path) : bytes(contents(path)) {
    std::memcpy(&header_bytes, bytes.data(), 8);
    header = nlohmann::json::parse(bytes.substr(8, header_bytes));
  }

  size_t start(const std::string& name) const {
    return 8 + header_bytes + header.at(name).at("data_offsets")[0].get<size_t>();
  }
  Values values(const std::string& name) const {
    const std::map<std::string, sw_dtype> types = {
        {"F32", SW_F32}, {"BF16", SW_BF16}, {"F16", SW_F16}, {"I64", SW_I64}, {"U8", SW_U8}};
    const auto* data = reinterpret_cast<const std::byte*>(bytes.data());
    const size_t end = 8 + header_bytes + header.at(name).at("data_offsets")[1].get<size_t>();
    return decode(types.at(header.at(name).at("dtype")), Bytes(data + start(name), data + end));
  }

  std::string bytes;
  uint64_t header_bytes = 0;
  nlohmann::json header;
};

constexpr sw_load_options loading(int strict, int weights_only, int verify_first = 1) {
  sw_load_options options = SW_LOAD_OPTIONS_INIT;
  options.strict = strict;
  options.weights_only = weights_only;
  options.verify_first = verify_first;
  return options;
}

constexpr sw_save_options keeping(size_t last) {
  sw_save_options options = SW_SAVE_OPTIONS_INIT;
  options.keep_last = last;
  return options;
}

inline sw_status save(const SmallModel& model, const fs::path& path,
                      const sw_save_options& options = SW_SAVE_OPTIONS_INIT) {
  return sw_checkpoint_save(model, path.c_str(), &options, model.stream);
}

inline sw_status load(const SmallModel& model, const fs::path& path,
                      const sw_load_options& options = SW_LOAD_OPTIONS_INIT,
                      sw_bytes** left_out = nullptr) {
  return sw_checkpoint_load(model, path.c_str(), &options, left_out, model.stream);
}

// Opens a checkpoint for one call.
template <class Call, class... Arguments>
sw_status with_checkpoint(const fs::path& path, Call call, Arguments... arguments) {
  sw_checkpoint* handle = nullptr;
  const sw_status status = sw_checkpoint_open(path.c_str(), &handle);
  const sw::Checkpoint checkpoint(handle);
  return status != SW_OK ? status : call(handle, arguments...);
}

inline sw_status verify(const fs::path& path) {
  return with_checkpoint(path, sw_checkpoint_verify, nullptr, nullptr);
}

inline sw_status consolidate(const fs::path& path, const fs::path& out,
                             const sw_consolidate_options& options = SW_CONSOLIDATE_OPTIONS_INIT) {
  return with_checkpoint(path, sw_checkpoint_consolidate, out.c_str(), &options);
}

inline std::optional<std::string> blob_of(const fs::path& path, const char* name,
                                          int rank = SW_SHARED) {
  const sw::Checkpoint checkpoint = sw::open_checkpoint(path.c_str());
  const void* data = nullptr;
  size_t bytes = 0;
  sw::check(sw_checkpoint_blob(checkpoint.get(), name, rank, &data, &bytes));
  return data != nullptr ? std::optional(std::string(static_cast<const char*>(data), bytes))
                         : std::nullopt;
}

// A checkpoint of one step of AdamW on a single tensor.
inline void save_one_step(const fs::path& path, int ranks, const Values& weights, double lr = 0) {
  run_connected({SW_DEVICE_HOST, ranks}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", weights}}, {adamw(lr, 0)});
    model.create(comm);
    model.backward({Values(weights.size(), 1)});
    model.step();
    sw::check(save(model, path));
  });
}

}  // namespace shardwise::test
