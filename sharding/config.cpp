#include "sharding/config.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

namespace shardwise {
namespace {

void check_values(const Config& c, int ranks) {
  require(c.stage >= 0 && c.stage <= 3, "stage must be from 0 to 3, but is ", c.stage);
  require(c.shard_ranks == 0 || (c.shard_ranks > 0 && ranks % c.shard_ranks == 0),
          "shard_ranks must be 0 or divide the ", ranks, " ranks, but is ", c.shard_ranks);
  require(c.bucket_bytes > 0, "bucket_bytes must be at least 1");
  check_norm_type(c.norm_type);
  require(c.max_skips > 0, "max_skips must be at least 0, but is ", c.max_skips);
  require(c.min_loss_scale >= 0, "min_loss_scale must be at least 0, but is ", c.min_loss_scale);
  require(!c.wire_dtype || is_trainable(*c.wire_dtype), "wire_dtype must be f32, bf16 or f16");
  require(c.state_bits == 8 || c.state_bits == 32, "state_bits must be 8 or 32, but is ",
          c.state_bits);
  require(c.compress == Codec::kNone || is_linear(c.compress),
          "compress must be int8 or int4, but is ", name_of(c.compress));
  if (c.scaler) about("scaler", [&] { c.scaler->validate(); });
  require(!c.params.empty(), "an engine needs at least one parameter");
  for (size_t i = 0; i < c.groups.size(); ++i) {
    about(cat("group ", i), [&] { c.groups[i].validate(); });
  }

  std::vector<bool> listed(c.params.size());
  for (const size_t param : c.grad_order) {
    require(param < listed.size() && !listed[param],
            "grad_order must list each parameter once, but has a stray ", param);
    listed[param] = true;
  }
}

void check_combinations(const Config& c) {
  require(c.stage > 0 || c.shard_ranks <= 1, "shard_ranks is set, but stage 0 shards nothing");
  require(c.move_params_to_cpu || !c.move_grads_to_cpu,
          "move_grads_to_cpu needs move_params_to_cpu: an update on the GPU would fetch them back");
  for (size_t i = 0; i < c.groups.size(); ++i) {
    require(c.state_bits == 32 || c.groups[i].algorithm != Algorithm::kExternal, "group ", i,
            " is SW_EXTERNAL, but state_bits 8 is only for the engine's own AdamW, Adam and SGD");
  }
  if (c.keeps_weights()) {
    require(c.prefetch && std::count(c.reshards.begin(), c.reshards.end(), false) == 0,
            "resharding and prefetch are settings of stage 3: stage ", c.stage, " gathers nothing");
  } else {
    require(!c.write_back, "write_back is not for stage 3: it would keep whole weights");
    require(c.grad_order.empty(), "grad_order is not for stage 3, whose buckets are its units");
  }
  if (!c.inference) return;
  require(c.stage == 0 || c.stage == 3, "inference needs stage 0 or 3: stage ", c.stage,
          " shards only what training needs");
  require(!c.scaler && !c.wire_dtype && !c.weighted && !c.strict && !c.move_params_to_cpu &&
              c.grad_order.empty(),
          "inference has no gradients or optimizer, so it takes no scaler, wire_dtype, weighted, ",
          "strict, move_params_to_cpu or grad_order");
}

}  // namespace

size_t Param::count() const {
  size_t count = 1;
  for (const int64_t extent : shape) {
    require(extent >= 0, "its shape has an extent of ", extent);
    count = times(count, extent);
  }
  return carrier_count(*type, count);
}

std::string Param::describe() const {
  std::string use = "as a buffer";
  if (role == Role::kTrained) use = cat("in group ", group);
  if (role == Role::kFrozen) use = is_frozen_with_master ? "frozen with a master" : "frozen";
  return cat(type->name, "[", joined(shape, ", "), "] ", use);
}

size_t Config::unit_count() const {
  size_t count = 0;
  for (const Param& param : params) {
    require(param.unit < params.size(), "the unit of parameter \"", param.name, "\" is ",
            param.unit, ", but there cannot be more units than the ", params.size(), " parameters");
    count = std::max(count, param.unit + 1);
  }
  return count;
}

std::vector<size_t> Config::arrivals() const {
  if (!grad_order.empty()) return grad_order;
  std::vector<size_t> order(params.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

const Param& Config::checked_param(size_t param) const {
  require(param < params.size(), "there is no parameter ", param, ": the engine has ",
          params.size());
  return params[param];
}

void Config::complete(int ranks) {
  check_values(*this, ranks);
  check_combinations(*this);
  std::unordered_map<std::string_view, size_t> earlier;
  for (Param& param : params) {
    if (inference && param.role == Role::kTrained) param.role = Role::kFrozen;
    about(param.title(), [&] {
      times(param.count(), sizeof(double));
      if (param.role == Role::kTrained) {
        require(param.type->is_trainable(), "its type is ", param.type->name,
                ", but must be f32, bf16 or f16 unless it is frozen or a buffer");
        require(param.group < groups.size(), "its group is ", param.group, ", but there are only ",
                groups.size());
      } else {
        param.group = 0;
        require(!param.is_frozen_with_master || param.type->is_trainable(), "its type is ",
                param.type->name, ", but only f32, bf16 and f16 can have a master");
      }
      if (!param.tied_to) return;
      const auto other = earlier.find(*param.tied_to);
      require(other != earlier.end(), "it is tied to \"", *param.tied_to,
              "\", but no earlier parameter has that name");
      param.tie = owner(other->second);
      require(param.data == nullptr || param.data == params[*param.tie].data,
              "it is tied, so its data must be NULL or that of \"", params[*param.tie].name, "\"");
      require(param.describe() == params[*param.tie].describe(), "it is ", param.describe(),
              ", but is tied to \"", *param.tied_to, "\", which is ",
              params[*param.tie].describe());
    });
    require(earlier.emplace(param.name, earlier.size()).second, "two parameters are named \"",
            param.name, "\"");
  }
}

// Biases and the gains of norms stay exact. They are a thousandth of a model, but have outliers,
// and in distilgpt2 they would cause nine tenths of the error.
bool Config::gathers_encoded(const Param& param) const {
  constexpr size_t kLongestExactVector = size_t{1} << 16;
  return compresses_weights && !keeps_weights() && param.role != Role::kBuffer &&
         param.type->is_trainable() &&
         (param.shape.size() > 1 || param.count() > kLongestExactVector);
}

// All shard groups encode their weights if any must, or the replicas would come apart.
void Config::place(int ranks, int own_rank, const std::function<int(int)>& machine_of) {
  if (compress == Codec::kNone) return;
  const int shards = shard_count(ranks);
  std::set<int> all_machines;
  machine_ranks = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    compresses_weights |= machine_of(rank) != machine_of(rank - rank % shards);
    compresses_for_replicas |= machine_of(rank) != machine_of(rank % shards);
    machine_ranks += machine_of(rank) == machine_of(own_rank) ? 1 : 0;
    all_machines.insert(machine_of(rank));
  }
  machines = static_cast<int>(all_machines.size());
  if (machines == 1) compress = Codec::kNone;
}

std::vector<std::string> Config::describe() const {
  std::vector<std::string> lines = {
      cat("stage ", stage),
      cat("shard_ranks ", shard_ranks),
      cat("norm_type ", norm_type),
      scaler ? scaler->describe() : "no scaler",
      cat("wire_dtype ", wire_dtype ? name_of(*wire_dtype) : "SW_OWN_DTYPE"),
      cat("weighted ", int{weighted}),
      cat("inference ", int{inference}),
      cat("move_params_to_cpu ", int{move_params_to_cpu}),
      cat("move_grads_to_cpu ", int{move_grads_to_cpu}),
      cat("bucket_bytes ", bucket_bytes),
      cat("max_skips ", max_skips),
      cat("min_loss_scale ", min_loss_scale),
      cat("trusts_writes ", int{trusts_writes}),
      cat("state_bits ", state_bits),
      cat("compress ", name_of(compress)),
      cat("prefetch ", int{prefetch})};
  for (const Optimizer& group : groups) lines.push_back(cat("a group with ", group.describe()));
  for (const Param& param : params) {
    lines.push_back(cat(param.title(), " of ", param.describe(), " in unit ", param.unit,
                        reshards[param.unit] ? "" : " (not resharded)",
                        param.tie ? cat(", tied to \"", params[*param.tie].name, "\"") : ""));
  }
  for (const size_t param : grad_order) {
    lines.push_back(cat(params[param].title(), " next in grad_order"));
  }
  return lines;
}

}  // namespace shardwise
