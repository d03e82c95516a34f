// DLPack arrays as the pointers, counts and types of the C API, and the streams that use them.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "python/binding/calls.hpp"

namespace shardwise::python {

inline bool is_not_none(PyObject* object) { return object != Py_None; }

// An array argument. It takes any object, so that Buffer can say what is wrong with it.
class Array : public nb::object {
  // NOLINTNEXTLINE(readability-redundant-member-init): it is in the macro.
  NB_OBJECT_DEFAULT(Array, nb::object, "shardwise.protocols.Array", is_not_none)
};

// A device, with the index of a GPU, or -1 for any.
struct Place {
  // Takes "cpu", "cuda" or "cuda:1".
  static Place parse(const std::string& text);
  std::string name() const;

  sw_device device = SW_DEVICE_HOST;
  int index = -1;
};

sw_dtype to_dtype(const std::string& name);
const char* name_of(sw_dtype dtype);
size_t bytes_of(sw_dtype dtype, size_t count);
// Whether kernels and reductions can compute with this type.
inline bool is_arithmetic(sw_dtype dtype) { return dtype <= SW_U8; }

enum class Access : uint8_t { kRead, kWrite };

// A contiguous array of the caller's. One of a type that is not arithmetic counts as bytes.
struct Buffer {
  Buffer() = default;
  Buffer(const Array& given, const char* argument, Access access);

  // Checks of the type, size and device. Each returns the buffer, or raises an error that names it.
  const Buffer& of_known_type() const;
  const Buffer& of(sw_dtype wanted, size_t elements) const;
  const Buffer& on(const Place& place) const;

  const char* name = "";
  nb::ndarray<nb::ro> array;
  void* data = nullptr;
  size_t count = 0;
  sw_dtype dtype = SW_U8;
  bool has_known_type = true;
  // The array's own type, arithmetic or not, if the library has it.
  std::optional<sw_dtype> stored_type;
};

// Returns the library's memory as an array, which keeps `owner` alive.
Array view(void* data, const std::vector<size_t>& shape, sw_dtype dtype, const Place& place,
           std::shared_ptr<const void> owner);

// shardwise.Stream: a host stream, which keeps the arrays of its work until it is waited for.
class Stream {
 public:
  Stream();
  ~Stream() { handle_.close(); }  // Its work must end before the arrays are dropped.
  sw_stream raw() const { return handle_.shared().get(); }
  void keep(const Buffer& buffer) { kept_.push_back(buffer.array); }
  bool wait(std::optional<double> timeout);

 private:
  Handle<void> handle_;
  // What queued work may use, and how many arrays have been dropped from the front.
  std::deque<nb::ndarray<nb::ro>> kept_;
  size_t dropped_ = 0;
};

// A host stream, or the address of a CUDA stream.
using AnyStream = std::optional<std::variant<Stream*, uintptr_t>>;

// The stream of one call, and the arrays that the call uses on it.
class StreamUse {
 public:
  StreamUse(const Place& place, const AnyStream& stream);

  sw_stream stream() const { return stream_; }
  // These check an array's device, and keep it for a host stream. None gives a null buffer.
  Buffer take(const std::optional<Array>& array, const char* name, Access access) const;
  Buffer read(const std::optional<Array>& array, const char* name) const {
    return take(array, name, Access::kRead);
  }
  Buffer write(const std::optional<Array>& array, const char* name) const {
    return take(array, name, Access::kWrite);
  }
  void keep(const Buffer& buffer) const {
    if (host_stream_ != nullptr) host_stream_->keep(buffer);
  }

 private:
  Place place_;
  sw_stream stream_ = nullptr;
  Stream* host_stream_ = nullptr;
};

}  // namespace shardwise::python
