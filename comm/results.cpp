// Gathers per-sample results by broadcasts of bounded size.
#include "comm/results.hpp"

#include <cstring>

namespace shardwise {
namespace {

constexpr const char* kCall = "sw_gather_results";
constexpr size_t kBatchBytes = size_t{4} << 20;

void validate(const Results& own) {
  require(own.bytes_each > 0, "bytes_each must be at least 1");
  times(std::max(own.samples, own.count), own.bytes_each);
  require(own.count == 0 || (own.indices != nullptr && own.values != nullptr),
          "indices or results is NULL");
  require(own.ordered == nullptr || !overlap({own.values, own.count * own.bytes_each},
                                             {own.ordered, own.samples * own.bytes_each}),
          "results and ordered overlap");
  for (size_t i = 0; i < own.count; ++i) {
    require(own.indices[i] >= 0 && static_cast<size_t>(own.indices[i]) < own.samples, "index ",
            own.indices[i], " is not one of the ", own.samples, " samples");
  }
}

}  // namespace

size_t gather_results(Communicator& comm, const Results& own) {
  std::vector<bool> has_result;
  std::vector<int64_t> indices;
  std::vector<std::byte> values;
  comm.all_or_none(cat(kCall, "(", own.samples, " samples of ", own.bytes_each, " bytes)"), [&] {
    validate(own);
    has_result.resize(own.samples);
    indices.resize(divide_up(kBatchBytes, own.bytes_each + sizeof(int64_t)));
    values.resize(indices.size() * own.bytes_each);
  });

  const std::vector<size_t> counts = comm.share(own.count, kCall);
  for (int root = 0; root < comm.size(); ++root) {
    for (size_t first = 0; first < counts[root]; first += indices.size()) {
      const size_t count = std::min(indices.size(), counts[root] - first);
      if (root == comm.rank()) {
        std::copy_n(own.indices + first, count, indices.data());
        std::memcpy(values.data(), element(own.values, first * own.bytes_each, Dtype::kU8),
                    count * own.bytes_each);
      }
      comm.run_on_host(broadcast_in_place({indices.data(), count, Dtype::kI64}, root, kCall));
      comm.run_on_host(broadcast_in_place({values.data(), count * own.bytes_each}, root, kCall));
      for (size_t i = 0; i < count; ++i) {
        if (own.ordered != nullptr && !has_result[indices[i]]) {
          std::memcpy(element(own.ordered, indices[i] * own.bytes_each, Dtype::kU8),
                      &values[i * own.bytes_each], own.bytes_each);
        }
        has_result[indices[i]] = true;
      }
    }
  }

  const size_t missing = std::count(has_result.begin(), has_result.end(), false);
  comm.all_or_none(kCall, [&] {
    require(missing == 0 || own.may_lack_some || own.ordered == nullptr, missing,
            " samples have no result on any rank, the first of them ",
            std::find(has_result.begin(), has_result.end(), false) - has_result.begin());
  });
  return missing;
}

}  // namespace shardwise
