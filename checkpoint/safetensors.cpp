#include "checkpoint/safetensors.hpp"

#include <bit>
#include <nlohmann/json.hpp>

#include "checkpoint/file.hpp"
#include "sharding/config.hpp"

namespace shardwise::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "files hold memory as it is");

constexpr std::string_view kMetadata = "__metadata__";

// Reads a header from the parser's events, since a tree of a large one would take hundreds of MiB.
// Depth 1 is the header's own object, depth 2 a tensor or the metadata, and depth 3 a tensor's
// list.
class HeaderReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  std::vector<TensorInfo> tensors;

  bool start_object(size_t /*size*/) override {
    ++depth_;
    if (depth_ == 2 && !in_metadata()) tensors.push_back({.name = name_, .shape = {}});
    if (depth_ == 2) lists_ = {};
    return depth_ <= 2 || unexpected("an object");
  }
  bool end_object() override {
    --depth_;
    if (depth_ == 1 && !in_metadata())
      about(cat("tensor ", in_quotes(name_)), [&] { finish_tensor(); });
    return true;
  }
  bool key(std::string& text) override {
    require_file(text.size() <= 2 * kMaxNameBytes + 1, "a name is past the limit of ",
                 kMaxNameBytes, " bytes");
    std::string& current = depth_ == 1 ? name_ : field_;
    current = std::move(text);
    return true;
  }
  bool string(std::string& text) override {
    if (depth_ != 2) return unexpected("text");
    if (!in_metadata() && field_ == "dtype") tensors.back().type = &type_named(text);
    return true;
  }
  bool start_array(size_t /*size*/) override {
    if (depth_ != 2 || in_metadata()) return unexpected("a list");
    ++depth_;
    list().emplace();
    return true;
  }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || value > INT64_MAX) return unexpected(cat("the number ", value));
    require_file(list()->size() < kMaxDimensions, "a shape is past the limit of ", kMaxDimensions,
                 " dimensions");
    list()->push_back(static_cast<int64_t>(value));
    return true;
  }

  bool null() override { return (depth_ == 1 && in_metadata()) || unexpected("null"); }
  bool boolean(bool /*value*/) override { return unexpected("a truth value"); }
  bool number_integer(int64_t value) override { return unexpected(cat("the number ", value)); }
  bool number_float(double value, const std::string& /*text*/) override {
    return unexpected(cat("the number ", value));
  }
  bool binary(binary_t& /*value*/) override { return false; }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fail(Status::kFile, "its header is not valid JSON, at byte ", position);
  }

 private:
  using List = std::optional<std::vector<int64_t>>;

  bool in_metadata() const { return name_ == kMetadata; }
  List& list() { return lists_[field_ == "shape" ? 0 : field_ == "data_offsets" ? 1 : 2]; }

  bool unexpected(const std::string& what) const {
    fail(Status::kFile, "its header has ", what, " where none belongs",
         name_.empty() ? "" : cat(", in ", in_quotes(name_)));
  }

  void finish_tensor() {
    TensorInfo& info = tensors.back();
    const auto& [shape, offsets, other] = lists_;
    require_file(info.type != nullptr && shape && offsets && offsets->size() == 2,
                 "it lacks a dtype, a shape or two data_offsets");
    info.shape = *shape;
    info.begin = offsets->front();
    info.end = offsets->back();
    require_file(info.end >= info.begin && info.bytes() == byte_count(*info.type, info.shape),
                 "its data_offsets do not fit its type and shape");
  }

  int depth_ = 0;
  std::string name_;
  std::string field_;
  // The current tensor's shape, its offsets, and any other list.
  std::array<List, 3> lists_;
};

// Throws if two tensors have one name, or one has the name of the metadata.
template <class Tensors>
void check_names(const Tensors& tensors) {
  std::vector<std::string_view> names = {kMetadata};
  for (const auto& info : tensors) names.push_back(std::invoke(&TensorInfo::name, info));
  std::sort(names.begin(), names.end());
  const auto twice = std::adjacent_find(names.begin(), names.end());
  if (twice != names.end())
    fail(Status::kFile, "the name ", in_quotes(std::string(*twice)), " is used twice");
}

}  // namespace

const ElementType& type_in_shard(const ElementType& type) {
  return type.is_in_safetensors && type.bits % 8 == 0 ? type : element_type(Dtype::kU8);
}

const ElementType& type_named(std::string_view name) {
  for (const ElementType& type : kElementTypes) {
    if (name == type.file_name) return type;
  }
  fail(Status::kFile, "the type ", in_quotes(std::string(name.substr(0, 32))), " is not known");
}

size_t element_count(const std::vector<int64_t>& shape) {
  require_file(shape.size() <= kMaxDimensions, "a shape is past the limit of ", kMaxDimensions,
               " dimensions");
  size_t count = 1;
  for (const int64_t extent : shape) {
    require_file(extent >= 0 && !__builtin_mul_overflow(count, extent, &count) &&
                     count <= kMaxCount / sizeof(double),
                 "a shape is negative, or past the limit of 2^53 elements");
  }
  return count;
}

size_t byte_count(const ElementType& type, const std::vector<int64_t>& shape) {
  const size_t bits = element_count(shape) * type.bits;
  require_file(bits % 8 == 0, "its values of ", type.file_name, " are not whole bytes");
  return bits / 8;
}

std::vector<TensorInfo> parse_header(std::string_view json, uint64_t data_bytes) {
  require_file(json.starts_with('{'), "it is not a safetensors file");
  HeaderReader reader;
  nlohmann::json::sax_parse(json, &reader);
  std::vector<TensorInfo> tensors = std::move(reader.tensors);
  check_names(tensors);
  std::stable_sort(tensors.begin(), tensors.end(), [](const TensorInfo& a, const TensorInfo& b) {
    return std::pair(a.begin, a.end) < std::pair(b.begin, b.end);
  });
  uint64_t covered = 0;
  for (const TensorInfo& info : tensors) {
    if (info.begin != covered || info.end > data_bytes) {
      fail(Status::kFile,
           info.begin != covered ? "there is a gap or an overlap before" : "it is cut short in",
           " tensor ", in_quotes(info.name));
    }
    covered = info.end;
  }
  require_file(covered == data_bytes, "it has ", data_bytes - covered,
               " bytes after its last tensor");
  return tensors;
}

std::string format_header(const std::vector<const TensorInfo*>& tensors, const Metadata& metadata) {
  check_names(tensors);
  std::string header(sizeof(uint64_t), '\0');
  // Growing by copies would take three times the memory, and pages that stay unused take none.
  header.reserve(std::min(kMaxJsonBytes, 256 * (tensors.size() + 1)));
  const auto to_member = [](const auto& pair) {
    return cat(in_quotes(pair.first), ":", in_quotes(pair.second));
  };
  header += cat("{\"", kMetadata, "\":{", joined(metadata, ",", to_member), "}");
  uint64_t next = 0;
  for (const TensorInfo* each : tensors) {
    const TensorInfo& info = *each;
    const uint64_t begin = next;
    next = plus(next, byte_count(*info.type, info.shape));
    header +=
        cat(",", in_quotes(info.name), R"(:{"dtype":")", info.type->file_name, R"(","shape":[)",
            joined(info.shape, ","), R"(],"data_offsets":[)", begin, ",", next, "]}");
  }
  header += '}';
  header.resize(round_up(header.size(), 8), ' ');
  const uint64_t length = header.size() - sizeof length;
  require_file(length <= kMaxJsonBytes, "the names of ", tensors.size(), " tensors take ", length,
               " bytes, and a safetensors header is limited to ", kMaxJsonBytes);
  std::memcpy(header.data(), &length, sizeof length);
  return header;
}

std::string in_quotes(const std::string& text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::all_of(text.begin(), text.end(), is_plain)) return cat("\"", text, "\"");
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace shardwise::checkpoint
