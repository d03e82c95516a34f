// An all-gather whose slices travel in a codec. Every rank decodes every slice, its own too, so all
// end with the same bits.
#pragma once

#include "comm/communicator.hpp"
#include "sharding/arena.hpp"

namespace shardwise {

class EncodedGather {
 public:
  // `bytes` holds the records of the largest whole buffer. Its calls all go on one stream.
  EncodedGather(Communicator& comm, Codec codec, size_t bytes)
      : comm_(comm), codec_(codec), records_(comm.device().allocate(bytes)) {}

  // Gives `whole` each rank's `own` as its slice. Collective.
  void run(ConstBuffer own, Buffer whole, const std::string& label, Stream stream) {
    const EncodedBuffer all{records_.data(), whole.count, Encoding::of(codec_)};
    comm_.kernels().encode(own, own_slice(all), stream);
    finish(all, whole, label, stream);
  }
  // The same if `whole` is alike on all ranks already, and only the differences from it travel. If
  // `*is_off`, which is in device memory, it stays as it is. `own` becomes the new slice before any
  // rank has that.
  void run_differences(Buffer own, Buffer whole, const bool* is_off, const std::string& label,
                       Stream stream) {
    const EncodedBuffer all{records_.data(), whole.count, Encoding::of(codec_), whole};
    comm_.kernels().encode(own, own_slice(all), stream, is_off);
    comm_.kernels().decode(own_slice(all), own, stream);
    finish(all, whole, label, stream);
  }

 private:
  EncodedBuffer own_slice(const EncodedBuffer& all) const {
    const size_t count = all.count / comm_.size();
    return all.slice(comm_.rank() * count, count);
  }
  void finish(const EncodedBuffer& all, Buffer whole, const std::string& label, Stream stream) {
    comm_.gather_in_place(all.stored(), label, stream);
    comm_.kernels().decode(all, whole, stream);
  }

  Communicator& comm_;
  Codec codec_;
  Memory records_;
};

}  // namespace shardwise
