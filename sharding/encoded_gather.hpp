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
    run(own, whole, {}, nullptr, label, stream);
  }
  // The same if `whole` is alike on all ranks already, and only the differences from it travel. If
  // `*is_off`, which is in device memory, it stays as it is.
  void run_differences(ConstBuffer own, Buffer whole, const bool* is_off, const std::string& label,
                       Stream stream) {
    run(own, whole, whole, is_off, label, stream);
  }

 private:
  void run(ConstBuffer own, Buffer whole, Buffer base, const bool* is_off, const std::string& label,
           Stream stream) {
    const EncodedBuffer all{records_.data(), whole.count, Encoding::of(codec_), base};
    comm_.kernels().encode(own, all.slice(comm_.rank() * own.count, own.count), stream, is_off);
    comm_.gather_in_place(all.stored(), label, stream);
    comm_.kernels().decode(all, whole, stream);
  }

  Communicator& comm_;
  Codec codec_;
  Memory records_;
};

}  // namespace shardwise
