// Copies values between their encoding, wherever that lies, and plain memory of the host. The host
// does the arithmetic, with the same bits as a GPU, so none of this needs a stream.
#pragma once

#include <functional>

#include "core/device.hpp"
#include "core/encoding.hpp"

namespace shardwise {

// Copies bytes of an engine's, which may be another rank's, to the host, and blocks until then.
using ByteReader = std::function<void(ConstBuffer from, void* into)>;

// Decodes `from` into `to`, which has as many values.
void read_decoded(const EncodedBuffer& from, Buffer to, const ByteReader& read);
// Encodes `from` into `to`, which `device` can write.
void write_encoded(ConstBuffer from, const EncodedBuffer& to, Device& device);

}  // namespace shardwise
