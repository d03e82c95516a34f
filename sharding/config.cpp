#include "sharding/config.hpp"

#include <unordered_set>

namespace shardwise {

size_t Param::count() const {
  size_t count = 1;
  for (const int64_t extent : shape) {
    require(extent >= 0, "its shape has an extent of ", extent);
    count = times(count, extent);
  }
  return count;
}

void Config::validate() const {
  require(stage >= 0 && stage <= 2, "stage must be 0, 1 or 2, but is ", stage);
  require(bucket_bytes > 0, "bucket_bytes must be at least 1");
  check_norm_type(norm_type);
  require(!params.empty(), "an engine needs at least one parameter");
  for (size_t i = 0; i < groups.size(); ++i) about(cat("group ", i), [&] { groups[i].validate(); });

  std::unordered_set<std::string_view> names;
  for (const Param& param : params) {
    require(names.insert(param.name).second, "two parameters are named \"", param.name, "\"");
    about(param.title(), [&] {
      require(is_trainable(param.dtype), "its type is ", name_of(param.dtype),
              ", but must be f32, bf16 or f16");
      require(param.group < groups.size(), "its group is ", param.group, ", but there are only ",
              groups.size());
      param.count();
    });
  }
}

std::vector<std::string> Config::describe() const {
  std::vector<std::string> lines = {cat("stage ", stage), cat("bucket_bytes ", bucket_bytes),
                                    cat("norm_type ", norm_type)};
  for (const Optimizer& group : groups) lines.push_back(cat("a group with ", group.describe()));
  for (const Param& param : params) {
    std::string shape;
    for (const int64_t extent : param.shape) shape += cat(shape.empty() ? "" : ", ", extent);
    lines.push_back(
        cat(param.title(), " of ", name_of(param.dtype), "[", shape, "] in group ", param.group));
  }
  return lines;
}

}  // namespace shardwise
