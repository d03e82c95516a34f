// The shuffles: two that reproduce torch.randperm, and one that needs no memory.
#include "samplers/shuffle.hpp"

#include <array>
#include <random>

#include "core/error.hpp"
#include "core/host/cores.hpp"
#include "core/host/host_device.hpp"

namespace shardwise {
namespace {

// From this count on torch.randperm takes 64-bit draws, and another algorithm.
constexpr uint64_t kWideDraws = UINT32_MAX / 20;

class Identity final : public Shuffle {
 public:
  uint64_t at(uint64_t position) override { return position; }
};

// Reproduces torch.randperm below kWideDraws, in 4 bytes for each sample. It is Fisher-Yates from
// the front: step i swaps entry i with a random later one, and so fixes position i. It therefore
// runs only as far as it is asked to. An entry holds its value XOR its position, so that fresh zero
// pages are the identity, and need not be filled first.
class TorchShuffle final : public Shuffle {
 public:
  TorchShuffle(uint32_t count, uint32_t seed)
      : count_(count),
        generator_(seed),
        entries_(static_cast<uint32_t*>(std::calloc(count, sizeof(uint32_t))), std::free) {
    if (!entries_) throw std::bad_alloc();
  }

  uint64_t at(uint64_t position) override {
    // Swaps in a row overlap their cache misses.
    constexpr uint64_t kAhead = 1024;
    const uint64_t goal = position < fixed_ ? 0 : std::min<uint64_t>(position + kAhead, count_);
    for (uint32_t& i = fixed_; i < goal; ++i) {
      const uint32_t other = i + static_cast<uint32_t>(generator_()) % (count_ - i);
      const uint32_t taken = entries_[other] ^ other;
      entries_[other] = entries_[i] ^ i ^ other;
      entries_[i] = taken ^ i;
    }
    return entries_[position] ^ position;
  }

 private:
  uint32_t count_;
  uint32_t fixed_ = 0;
  std::mt19937 generator_;
  std::unique_ptr<uint32_t[], void (*)(void*)> entries_;
};

// Reproduces torch.randperm from kWideDraws on, in 8 bytes for each sample. It is the inside-out
// Fisher-Yates: step i puts i at a random position up to i, and moves what was there to position i.
// The last step can still change the first position, so all of it runs at once.
class WideTorchShuffle final : public Shuffle {
 public:
  WideTorchShuffle(uint64_t count, uint32_t seed)
      : memory_(allocate_on_host(count * sizeof(uint64_t))), order_(memory_.data<uint64_t>()) {
    std::mt19937 generator(seed);
    // Places are drawn ahead, so that their cache misses overlap.
    std::array<uint64_t, 32> places{};
    for (uint64_t i = 0; i < count + places.size(); ++i) {
      uint64_t& place = places[i % places.size()];
      if (i >= places.size()) {
        order_[i - places.size()] = order_[place];
        order_[place] = i - places.size();
      }
      const uint64_t high = generator();
      place = (high << 32 | generator()) % std::min(i + 1, count);
      __builtin_prefetch(order_ + place, 1);
    }
  }

  uint64_t at(uint64_t position) override { return order_[position]; }

 private:
  Memory memory_;
  uint64_t* order_;
};

// The swap-or-not shuffle of Hoang, Morris and Rogaway, which computes any position in 64 rounds
// with no table. Each round pairs x with pivot - x, modulo the count, and a hash of the pair
// decides whether the two swap. Unlike a Feistel network it needs no power of two, so no position
// takes longer than another, and it is even for the smallest counts too.
class StatelessShuffle final : public Shuffle {
 public:
  StatelessShuffle(uint64_t count, uint64_t seed, uint64_t epoch) : count_(count) {
    uint64_t state = mix(mix(seed + kStep) ^ epoch);
    for (Round& round : rounds_) {
      round.pivot = mix(state += kStep) % count;
      round.key = mix(state += kStep);
    }
  }

  uint64_t at(uint64_t x) override {
    for (const Round& round : rounds_) {
      const uint64_t partner = round.pivot - x + (round.pivot < x ? count_ : 0);
      x ^= (x ^ partner) * (mix(round.key ^ std::max(x, partner)) >> 63);
    }
    return x;
  }

 private:
  struct Round {
    uint64_t pivot;
    uint64_t key;
  };

  // The increment and the mixing function of SplitMix64.
  static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;
  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  uint64_t count_;
  std::array<Round, 64> rounds_{};
};

}  // namespace

void check_shuffle(ShuffleKind kind, uint64_t count) {
  if (kind != ShuffleKind::kTorch || count < kWideDraws) return;
  if (count <= machine_memory() / sizeof(uint64_t)) return;
  fail(Status::kMemory, "shuffling ", count,
       " samples as PyTorch does takes 8 bytes for each, and this machine has ", machine_memory(),
       ": use SW_SHUFFLE_STATELESS");
}

std::unique_ptr<Shuffle> make_shuffle(ShuffleKind kind, uint64_t count, uint64_t seed,
                                      uint64_t epoch) {
  if (kind == ShuffleKind::kNone || count <= 1) return std::make_unique<Identity>();
  if (kind == ShuffleKind::kStateless)
    return std::make_unique<StatelessShuffle>(count, seed, epoch);
  const auto torch_seed = static_cast<uint32_t>(seed + epoch);
  if (count < kWideDraws) return std::make_unique<TorchShuffle>(count, torch_seed);
  return std::make_unique<WideTorchShuffle>(count, torch_seed);
}

}  // namespace shardwise
