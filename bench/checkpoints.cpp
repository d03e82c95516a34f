// Saves and loads, taking turns with plain writes (with fsync) and reads of as many bytes.
//
//     shardwise run -n 2 -- checkpoint_bench FOLDER
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <functional>
#include <random>

#include "shardwise/shardwise.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

namespace fs = std::filesystem;

constexpr int kTurns = 5;

void require(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

// bf16 weights with AdamW at stage 3: 12 bytes are saved for each.
sw::Engine make_model(sw_comm* comm, size_t tensors, int64_t each) {
  std::vector<std::string> names(tensors);
  std::vector<sw_param> params;
  for (size_t i = 0; i < tensors; ++i) {
    names[i] = "model.layers." + std::to_string(i) + ".weight";
    params.push_back({names[i].c_str(), SW_BF16, 1, &each, nullptr, 0, i * 10 / tensors, nullptr,
                      SW_TRAINED, 0});
  }
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = 3;
  sw::Engine engine = sw::make_engine(comm, params, &options);
  std::minstd_rand random;
  for (size_t i = 0; i < tensors; ++i) {
    for (const char* name : {"master", "moment1", "moment2"}) {
      sw_shard shard = SW_SHARD_INIT;
      sw::check(sw_engine_shard(engine.get(), i, name, &shard));
      std::generate_n(static_cast<float*>(shard.data), shard.count,
                      [&] { return static_cast<float>(random()) * 0x1p-31F; });
    }
  }
  return engine;
}

template <class Transfer>
void move_all(const fs::path& path, int flags, char* data, size_t bytes, const Transfer& transfer) {
  const int fd = open(path.c_str(), flags, 0600);
  require(fd >= 0);
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(fd, data + done, std::min<size_t>(bytes - done, 4 << 20));
    require(moved > 0);
    done += moved;
  }
  require((flags == O_RDONLY || fsync(fd) == 0) && close(fd) == 0);
}

void drop_from_cache(const fs::path& folder) {
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const int fd = open(entry.path().c_str(), O_RDONLY);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
  }
}

void compare(sw_comm* comm, const fs::path& folder, size_t tensors, int64_t each) {
  const bool leads = sw_comm_rank(comm) == 0;
  const sw::Engine engine = make_model(comm, tensors, each);
  const size_t bytes = 12 * tensors * each / sw_comm_size(comm);
  const std::shared_ptr<char> plain = allocate(bytes);
  std::generate_n(reinterpret_cast<uint32_t*>(plain.get()), bytes / 4, std::minstd_rand());
  const fs::path saved = folder / "saved";
  const fs::path own = folder / std::to_string(sw_comm_rank(comm));

  const std::function<void()> save = [&] {
    sw::check(sw_checkpoint_save(engine.get(), saved.c_str(), nullptr, nullptr));
  };
  const std::function<void()> load = [&] {
    sw::check(sw_checkpoint_load(engine.get(), saved.c_str(), nullptr, nullptr, nullptr));
  };
  const std::function<void()> plain_write = [&] {
    move_all(own, O_WRONLY | O_CREAT, plain.get(), bytes, write);
  };
  const std::function<void()> plain_read = [&] {
    move_all(own, O_RDONLY, plain.get(), bytes, read);
  };
  const std::array works = {save, plain_write, load, plain_read, load, plain_read};
  std::array<std::vector<double>, works.size()> times;
  for (int turn = 0; turn < kTurns; ++turn) {
    for (size_t i = 0; i < works.size(); ++i) {
      if (leads && i == 0) fs::remove_all(folder), fs::create_directories(folder), sync();
      if (leads && i == 2) drop_from_cache(folder);
      sw::check(sw_barrier(comm, nullptr));
      times[i].push_back(seconds_for([&] {
        works[i]();
        sw::check(sw_barrier(comm, nullptr));
      }));
    }
  }
  if (!leads) return;
  fs::remove_all(folder);
  std::printf("%8zu %8zu", tensors, bytes * sw_comm_size(comm) >> 20);
  for (size_t i = 0; i < works.size(); i += 2) {
    std::printf(" %10.1f %5.0f%%", 1e3 * median(times[i]),
                100 * median(times[i + 1]) / median(times[i]));
  }
  std::printf("\n");
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("name a folder on the disk to measure");
  const sw::Comm comm = sw::make_comm();
  const auto folder = std::filesystem::path(argv[1]) / "checkpoint_bench.tmp";
  if (sw_comm_rank(comm.get()) == 0) {
    std::printf("# ms, and speed beside plain files\n%8s %8s %17s %17s %17s\n", "tensors", "MiB",
                "save", "load from disk", "load from cache");
  }
  // Ten times the bytes; then ten times the tensors, of one size.
  for (const auto& [tensors, each] :
       {std::pair(100, 124'000), {100, 1'240'000}, {2'000, 1024}, {20'000, 1024}}) {
    shardwise::bench::compare(comm.get(), folder, tensors, each);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "checkpoint_bench: %s\n", error.what());
  return 1;
}
