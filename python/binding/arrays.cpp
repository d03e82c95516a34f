#include "python/binding/arrays.hpp"

#include <array>
#include <charconv>
#include <tuple>

namespace shardwise::python {
namespace {

struct TypeInfo {
  // The type's name in PyTorch.
  const char* name;
  // DLPack's DLDataTypeCode.
  uint8_t code;
  uint8_t bits;
};

// In the order of sw_dtype.
constexpr auto kTypes = std::to_array<TypeInfo>({
    {"float64", 2, 64},
    {"float32", 2, 32},
    {"float16", 2, 16},
    {"bfloat16", 4, 16},
    {"int64", 0, 64},
    {"int32", 0, 32},
    {"uint8", 1, 8},
    {"int8", 0, 8},
    {"int16", 0, 16},
    {"uint16", 1, 16},
    {"uint32", 1, 32},
    {"uint64", 1, 64},
    {"bool", 6, 8},
    {"float8_e4m3fn", 10, 8},
    {"float8_e5m2", 12, 8},
    {"float8_e4m3fnuz", 11, 8},
    {"float8_e5m2fnuz", 13, 8},
    {"float8_e8m0fnu", 14, 8},
    {"float6_e2m3fn", 15, 6},
    {"float6_e3m2fn", 16, 6},
    {"float4_e2m1fn", 17, 4},
    {"complex32", 5, 32},
    {"complex64", 5, 64},
    {"complex128", 5, 128},
});
static_assert(kTypes.size() == SW_C128 + 1);

nb::dlpack::dtype dlpack_type(sw_dtype dtype) {
  return {kTypes[dtype].code, kTypes[dtype].bits, 1};
}

template <class Matches>
std::optional<sw_dtype> find_type(const Matches& matches) {
  const auto found = std::find_if(kTypes.begin(), kTypes.end(), matches);
  if (found == kTypes.end()) return std::nullopt;
  return static_cast<sw_dtype>(found - kTypes.begin());
}

bool is_contiguous(const nb::ndarray<nb::ro>& array) {
  int64_t expected = 1;
  for (size_t axis = array.ndim(); axis-- > 0; expected *= array.shape(axis)) {
    if (array.shape(axis) > 1 && array.stride(axis) != expected) return array.size() == 0;
  }
  return true;
}

[[noreturn]] void refuse(const char* name, const std::string& complaint) {
  fail(SW_ERROR_ARGUMENT, name + (" " + complaint));
}

}  // namespace

Place Place::parse(const std::string& text) {
  if (text == "cpu") return {};
  Place place{SW_DEVICE_CUDA};
  if (text == "cuda") return place;
  const char* end = text.data() + text.size();
  if (text.starts_with("cuda:") && std::from_chars(&text[5], end, place.index).ptr == end &&
      place.index >= 0) {
    return place;
  }
  refuse("device", "is \"" + text + "\", but must be cpu, cuda or cuda:N");
}

std::string Place::name() const {
  return device == SW_DEVICE_HOST ? "cpu" : index < 0 ? "cuda" : "cuda:" + std::to_string(index);
}

sw_dtype to_dtype(const std::string& name) {
  if (const auto dtype = find_type([&](const TypeInfo& t) { return t.name == name; }))
    return *dtype;
  std::string known;
  for (const TypeInfo& type : kTypes) known.append(known.empty() ? "" : ", ").append(type.name);
  refuse("dtype", "is \"" + name + "\", but must be one of " + known);
}

const char* name_of(sw_dtype dtype) { return kTypes.at(dtype).name; }
size_t bytes_of(sw_dtype dtype, size_t count) { return count * kTypes.at(dtype).bits / 8; }

Buffer::Buffer(const Array& given, const char* argument, Access access) : name(argument) {
  nb::ndarray<> writable;
  if (nb::try_cast(given, writable, false)) {
    array = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(given, array, false)) {
    refuse(name, std::string("is a ") + nb::inst_name(given).c_str() +
                     " that does not export its memory through DLPack");
  } else if (access == Access::kWrite) {
    refuse(name, "is read-only");
  }
  if (!is_contiguous(array)) refuse(name, "is not contiguous");
  // PyTorch exports the memory of such a view, whose values have the other sign.
  const bool is_capsule = PyCapsule_CheckExact(given.ptr());  // A failed lookup is slow.
  if (const nb::object is_neg = is_capsule ? nb::none() : nb::getattr(given, "is_neg", nb::none());
      !is_neg.is_none() && (nb::cast<bool>(is_neg()) || nb::cast<bool>(given.attr("is_conj")()))) {
    refuse(name, "is a negated or conjugated view: call resolve_neg() or resolve_conj() first");
  }
  // An element of a packed type has several lanes.
  const nb::dlpack::dtype type = array.dtype();
  stored_type = find_type([&](const TypeInfo& t) {
    return t.code == type.code && t.bits == type.bits && (type.lanes == 1 || t.bits < 8);
  });
  has_known_type = stored_type && is_arithmetic(*stored_type);
  if (has_known_type) dtype = *stored_type;
  count = has_known_type ? array.size() : (array.size() * type.bits * type.lanes + 7) / 8;
  data = const_cast<void*>(array.data());
}

const Buffer& Buffer::of_known_type() const {
  if (has_known_type) return *this;
  refuse(name, "must be of float64, float32, float16, bfloat16, int64, int32 or uint8");
}

const Buffer& Buffer::of(sw_dtype wanted, size_t elements) const {
  if (array.is_valid() && (dtype != wanted || count != elements)) {
    refuse(name, "has " + std::to_string(count) + " x " + name_of(dtype) + ", but must have " +
                     std::to_string(elements) + " x " + name_of(wanted));
  }
  return *this;
}

const Buffer& Buffer::on(const Place& place) const {
  const int kind = array.device_type();
  const bool is_on_gpu = kind == nb::device::cuda::value;
  const bool fits = place.device == SW_DEVICE_HOST
                        ? kind == nb::device::cpu::value
                        : is_on_gpu && (place.index < 0 || place.index == array.device_id());
  if (fits || kind == nb::device::cuda_host::value || kind == nb::device::cuda_managed::value) {
    return *this;
  }
  refuse(name, "is not on " + place.name());
}

Array view(void* data, const std::vector<size_t>& shape, sw_dtype dtype, const Place& place,
           std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule capsule(new Owner(std::move(owner)),
                            [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  const bool is_on_gpu = place.device == SW_DEVICE_CUDA;
  const nb::ndarray<nb::array_api> array(
      data, shape.size(), shape.data(), capsule, nullptr, dlpack_type(dtype),
      is_on_gpu ? nb::device::cuda::value : nb::device::cpu::value, is_on_gpu ? place.index : 0);
  return nb::borrow<Array>(nb::cast(array, nb::rv_policy::reference));
}

Stream::Stream() {
  sw_stream stream = nullptr;
  check(sw_stream_create(&stream));
  handle_ = {stream, sw_stream_destroy};
}

bool Stream::wait(std::optional<double> timeout) {
  const size_t goal = dropped_ + kept_.size();
  sw_stream stream = raw();
  bool is_done = false;
  try {
    is_done = wait_in_slices(timeout, [&](double seconds) {
      return check(unchecked([&] { return sw_stream_wait(stream, seconds); }));
    });
  } catch (const nb::python_error& error) {
    if (error.matches(nb::module_::import_("shardwise.errors").attr("Error"))) throw;
    // A signal ends the work too, or the program's exit would wait for it.
    set_interrupting(true);
    wait_quietly([&] { std::ignore = sw_stream_wait(stream, INFINITY); });
    set_interrupting(false);
    throw;
  }
  while (is_done && dropped_ < goal) {
    const nb::ndarray<nb::ro> array = std::move(kept_.front());  // Freeing it may run Python.
    kept_.pop_front();
    ++dropped_;
  }
  return is_done;
}

StreamUse::StreamUse(const Place& place, const AnyStream& stream) : place_(place) {
  if (!stream) return;
  const auto* address = std::get_if<uintptr_t>(&*stream);
  require((address != nullptr) == (place.device == SW_DEVICE_CUDA),
          "stream must be a shardwise.Stream on the host, and a CUDA stream's address on a GPU");
  if (address == nullptr) host_stream_ = std::get<Stream*>(*stream);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python names a CUDA stream.
  stream_ = address != nullptr ? reinterpret_cast<sw_stream>(*address) : host_stream_->raw();
}

Buffer StreamUse::take(const std::optional<Array>& array, const char* name, Access access) const {
  if (!array) return {};
  Buffer buffer(*array, name, access);
  keep(buffer.on(place_));
  return buffer;
}

}  // namespace shardwise::python
