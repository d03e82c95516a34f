#include "comm/nccl/encoded_sums.hpp"

#include <set>

#include "comm/nccl/memory.hpp"

namespace shardwise::nccl {

// It connects to its peers now, by exchanging a byte with each.
EncodedSums::EncodedSums(const Membership& membership, const HostLink& host, Kernels& kernels,
                         LevelComm* inside, Buffer staging)
    : rank_(membership.rank),
      encoding_(Encoding::of(membership.compress)),
      kernels_(kernels),
      staging_(staging),
      machines_(*membership.machines),
      levels_(machines_, rank_),
      across_(membership, host, kernels.device(),
              {.channels = message_channels(machines_.count())}),
      inside_(inside) {
  if (inside_ == nullptr && machines_.count() < machines_.ranks()) {
    inside_ = &own_inside_.emplace(levels_.inside(), membership, host, kernels.device());
  }
  std::vector<Transfer> handshakes;
  for (const int peer : peers()) {
    handshakes.push_back(Transfer::send(staging_.slice(rank_, 1), peer));
    handshakes.push_back(Transfer::receive(staging_.slice(peer, 1), peer));
  }
  const Owner stream = kernels.device().make_stream();
  across_.exchange(handshakes, {stream.get()});
  across_.finish({stream.get()});
}

std::vector<int> EncodedSums::peers() const {
  const Level& level = levels_.across();
  std::set<int> all(level.slices().begin(), level.slices().end());
  for (int number = 0; number < level.size(); ++number) all.insert(level.member(rank_, number));
  all.erase(rank_);
  return {all.begin(), all.end()};
}

void EncodedSums::reserve(size_t count) {
  addends_ = EncodedRows::shaped(machines_.count() - 1, count, encoding_.codec);
  addend_memory_ = kernels_.device().allocate(addends_.bytes());
  addends_.data = addend_memory_.data();
}

// The slices cross in chunks, for each of which the staging buffer has a row for every rank.
void EncodedSums::reduce_scatter(Buffer whole, size_t start, Stream stream) {
  if (levels_.inside().size() > 1) inside_->run({&whole, 1}, true, stream);
  const Level& level = levels_.across();
  const size_t length = whole.count / machines_.ranks();
  const size_t rows = machines_.ranks();
  const size_t most = staging_.bytes() / rows / record_bytes(encoding_.codec) * kBlockSize;
  const EncodedBuffer staged{staging_.data, rows * most, encoding_};

  for (size_t first = 0; first < length; first += most) {
    const size_t count = std::min(most, length - first);
    const auto part = [&](int slice) { return whole.slice(slice * length + first, count); };
    const auto row = [&](int index) { return staged.slice(index * most, count); };
    std::vector<Transfer> transfers;
    for (const int slice : level.slices()) {
      if (slice == rank_) continue;
      kernels_.encode(part(slice), row(slice), stream);
      transfers.push_back(Transfer::send(row(slice).stored(), slice));
    }
    size_t next_addend = 0;
    for (int number = 0; number < level.size(); ++number) {
      if (number == level.own_number()) continue;
      const EncodedBuffer addend = addends_.from(start + first).row(next_addend++, count);
      transfers.push_back(Transfer::receive(addend.stored(), level.member(rank_, number)));
    }
    across_.exchange(transfers, stream);
  }
}

size_t EncodedSums::bytes() const {
  const int local_ranks = levels_.inside().size();
  return addend_memory_.bytes() +
         peers().size() * message_channels(machines_.count()) * kConnectionBytes +
         (own_inside_ && local_ranks > 1 ? connection_bytes(local_ranks, Workload::kEngine) : 0);
}

}  // namespace shardwise::nccl
