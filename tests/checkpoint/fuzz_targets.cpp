#include "tests/checkpoint/fuzz_targets.hpp"

#include <sys/mman.h>

#include "checkpoint/index.hpp"
#include "checkpoint/manifest.hpp"

namespace shardwise::test {
namespace {

using namespace checkpoint;

void insist(bool condition) {
  if (!condition) std::abort();
}

template <class Read>
bool is_accepted(const Read& read) {
  try {
    read();
    return true;
  } catch (const Error& error) {
    insist(error.status() == Status::kFile);
    return false;
  }
}

}  // namespace

bool fuzz_safetensors(std::string_view bytes) {
  const Descriptor memory(memfd_create("fuzz", 0));
  insist(write(memory.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  const auto read_all = [&](std::optional<FileChecksum> expected) {
    const TensorReader reader(File::open(cat("/proc/self/fd/", memory.get()), File::Links::kFollow),
                              expected);
    for (const TensorInfo& info : reader.tensors()) {
      insist(info.end <= bytes.size() && reader.find(info.name) == &info);
      std::vector<std::byte> data(byte_count(*info.type, info.shape));
      reader.read(info, 0, data);
      if (!data.empty()) reader.read(info, 1, std::span(data).subspan(1));
    }
    return reader.tensors().empty()
               ? 0
               : bytes.size() - reader.tensors().back().end + reader.tensors()[0].end;
  };
  // Anyone can make a checksum that fits, so try the one for a table of checksums that comes first.
  return is_accepted([&] {
    const std::span prefix(bytes.data(), read_all(std::nullopt));
    is_accepted([&] { read_all(FileChecksum{bytes.size(), checksum(std::as_bytes(prefix))}); });
  });
}

// The checksum is compared last, so that input which fails it has been through all the rest.
bool fuzz_manifest(std::string_view bytes) {
  return is_accepted([&] {
    const Manifest manifest = parse_manifest(bytes);
    const std::string text = format_manifest(manifest);
    insist(text.size() <= max_json_bytes(manifest));
    insist(format_manifest(parse_manifest(text)) == text);
  });
}

bool fuzz_index(std::string_view bytes) {
  return is_accepted([&] {
    for (const auto& [tensor, file] : parse_index(bytes))
      insist(Path(file).filename() == file && file != "..");
  });
}

}  // namespace shardwise::test

#ifdef FUZZ_TARGET
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  shardwise::test::FUZZ_TARGET({data, size});
  return 0;
}
#endif
