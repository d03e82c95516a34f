// The four fences of a window. One rank's stream is late at the one place where a fence must hold
// the others back.
#include "api/handles.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

constexpr size_t kSlice = 64;
constexpr size_t kSliceBytes = kSlice * sizeof(float);
constexpr int kRanks = 3;

class Flat {
 public:
  Flat(const Rank& rank, sw_comm* comm)
      : stream(rank.device),
        buffer{comm->allocate(kRanks * kSliceBytes).data(), kRanks * kSlice, Dtype::kF32},
        rank_(rank),
        ones_(rank.device, SW_F32, Values(buffer.count, 1)),
        seen_(rank.device, SW_F32, Values(buffer.count, -1)) {}

  void be_late_on_rank_1() const {
    if (rank_.rank == 1) stream.stall(std::chrono::milliseconds(150));
  }
  void set_to_ones() const { stream.copy(buffer.data, ones_.data(), buffer.bytes()); }
  void look() const { stream.copy(seen_.data(), buffer.data, buffer.bytes()); }
  // Some transports give the sum, and others each rank's slice.
  void read(const PeerBuffers& sources) const {
    source_count_ = sources.data.size();
    for (size_t k = 0; k < source_count_; ++k) {
      stream.copy(seen_.data(k * kSlice), sources.data[k], kSliceBytes);
    }
  }
  void write_ones(const PeerBuffers& peers) const {
    stream.copy(buffer.slice(rank_.rank * kSlice, 0).data, ones_.data(), kSliceBytes);
    for (void* peer : peers.data) stream.copy(peer, ones_.data(), kSliceBytes);
  }

  Values seen() const { return seen_.read(stream); }
  double sum_of_sources() const {
    const Values values = seen();
    return std::accumulate(values.data(), values.data() + source_count_ * kSlice, 0.0) / kSlice;
  }

  TestStream stream;
  Buffer buffer;

 private:
  const Rank& rank_;
  Array ones_;
  Array seen_;
  mutable size_t source_count_ = 0;
};

class Windows : public OnEachDevice {
 protected:
  static void on_flat(const std::function<void(const Flat&, sw_comm*, Stream)>& body) {
    run_connected({device(), kRanks}, [&](const Rank& rank, sw_comm* comm) {
      const Flat flat(rank, comm);
      sw::check(sw_barrier(comm, nullptr));
      comm->wait();
      body(flat, comm, {flat.stream});
    });
  }
};
RUN_ON_EACH_DEVICE(Windows);

TEST_P(Windows, GradientsAreReadyBeforeAPeerReadsThem) {
  on_flat([](const Flat& flat, sw_comm* comm, Stream stream) {
    flat.be_late_on_rank_1();
    flat.set_to_ones();
    comm->with_sources(flat.buffer, "", stream, [&](const PeerBuffers& all) { flat.read(all); });
    EXPECT_EQ(flat.sum_of_sources(), kRanks);
  });
}

TEST_P(Windows, PeersAreDoneBeforeTheBufferIsReused) {
  on_flat([](const Flat& flat, sw_comm* comm, Stream stream) {
    comm->with_sources(flat.buffer, "", stream, [&](const PeerBuffers& all) {
      flat.be_late_on_rank_1();
      flat.read(all);
    });
    flat.set_to_ones();
    EXPECT_EQ(flat.sum_of_sources(), 0);
  });
}

TEST_P(Windows, ReadersOfTheWeightsAreDoneBeforeAPeerWritesThem) {
  on_flat([](const Flat& flat, sw_comm* comm, Stream stream) {
    flat.be_late_on_rank_1();
    flat.look();
    comm->with_destinations(flat.buffer, "", stream,
                            [&](const PeerBuffers& to) { flat.write_ones(to); });
    EXPECT_TRUE(same(flat.seen(), Values(flat.buffer.count, 0)));
  });
}

TEST_P(Windows, WritesHaveLandedBeforeTheNextRead) {
  on_flat([](const Flat& flat, sw_comm* comm, Stream stream) {
    comm->with_destinations(flat.buffer, "", stream, [&](const PeerBuffers& to) {
      flat.be_late_on_rank_1();
      flat.write_ones(to);
    });
    flat.look();
    EXPECT_TRUE(same(flat.seen(), Values(flat.buffer.count, 1)));
  });
}

}  // namespace
}  // namespace shardwise::test
