// An engine's parameters, options and presets.
#include "api/config.hpp"

#include "api/callbacks.hpp"

namespace shardwise {
namespace {

std::vector<Optimizer> to_groups(const sw_engine_options& options) {
  if (options.groups == nullptr && options.group_count == 0) {
    const sw_optimizer defaults = SW_ADAMW_INIT;
    return {to_optimizer(&defaults)};
  }
  require(options.group_count > 0, "groups is set, but group_count is 0");
  const size_t stride = checked(options.groups, "groups").struct_size;
  return read_array(options.groups, options.group_count, stride, "groups", [&](sw_optimizer group) {
    require(group.struct_size == stride, "its struct_size differs from the first one's");
    group.struct_size = sizeof group;
    return to_optimizer(&group);
  });
}

struct Preset {
  const char* name;
  const char* description;
  int stage;
  bool reshards = true;
  bool saves_memory = false;
};

constexpr std::array<Preset, 6> kPresets = {{
    {"ddp", "Every rank keeps everything, as in DDP.", 0},
    {"zero1", "Shards the optimizer state.", 1},
    {"zero2", "Shards the optimizer state and the gradients.", 2},
    {"zero3", "Shards the weights too, and gathers each unit ahead of its use.", 3},
    {"zero3_speed", "As zero3, but keeps gathered units until the step.", 3, false},
    {"zero3_min_memory", "As zero3, with no prefetch, and with offload to the host.", 3, true,
     true},
}};

}  // namespace

Param to_param(const sw_param& param) {
  require(param.name != nullptr && *param.name != '\0', "it has no name");
  require(param.ndim >= 0 && param.ndim <= kMaxDimensions, "ndim must be from 0 to ",
          kMaxDimensions, ", but is ", param.ndim);
  if (param.ndim > 0) deref(param.shape, "shape");
  const auto role = to_enum<sw_role>(param.role, SW_FROZEN_WITH_MASTER, "sw_role");
  return {.name = to_name(param.name, "its name"),
          .type = &to_element_type(param.dtype),
          .shape = {param.shape, param.shape + param.ndim},
          .group = param.group,
          .data = param.data,
          .unit = param.unit,
          .role = role == SW_FROZEN_WITH_MASTER ? Role::kFrozen : static_cast<Role>(role),
          .tied_to = param.tied_to != nullptr ? std::optional(to_name(param.tied_to, "tied_to"))
                                              : std::nullopt,
          .is_frozen_with_master = role == SW_FROZEN_WITH_MASTER};
}

Config to_config(const sw_param* params, size_t count, size_t stride, const sw_engine_options& o,
                 DeviceKind device) {
  // Offload to the host means nothing for an engine that is on the host.
  const bool is_on_host = device == DeviceKind::kHost && o.move_params_to_cpu != 0;
  Config config{.params = read_array(params, count, stride, "params", to_param),
                .groups = to_groups(o),
                .stage = o.stage,
                .shard_ranks = o.shard_ranks,
                .norm_type = o.norm_type,
                .weighted = o.weighted != 0,
                .strict = o.strict != 0,
                .inference = o.inference != 0,
                .move_params_to_cpu = o.move_params_to_cpu != 0 && !is_on_host,
                .move_grads_to_cpu = o.move_grads_to_cpu != 0 && !is_on_host,
                .bucket_bytes = o.bucket_bytes,
                .write_back = o.write_back != 0,
                .prefetch = o.prefetch != 0,
                .poison = o.poison != 0,
                .allocator = to_allocator(o.allocator)};
  if (o.max_skips != 0) config.max_skips = o.max_skips;
  config.min_loss_scale = o.min_loss_scale;
  config.trusts_writes = o.trusts_writes != 0;
  if (o.state_bits != 0) config.state_bits = o.state_bits;
  config.compress = to_enum<Codec>(o.compress, SW_CODEC_FOURTH_ROOT, "compress");
  require(o.reserved == 0, "the options' `reserved` must be 0");
  if (o.scaler != nullptr) {
    const sw_scaler scaler = checked(o.scaler, "scaler");
    config.scaler = {scaler.initial, scaler.growth, scaler.backoff, scaler.interval};
  }
  if (o.wire_dtype != SW_OWN_DTYPE) {
    config.wire_dtype = to_enum<Dtype, int32_t>(o.wire_dtype, SW_U8, "wire_dtype");
  }
  if (aligned(o.grad_order, "grad_order"))
    config.grad_order.assign(o.grad_order, o.grad_order + count);
  config.reshards.assign(config.unit_count(), o.reshard_after_forward != 0);
  if (aligned(o.reshard_units, "reshard_units")) {
    config.reshards.assign(o.reshard_units, o.reshard_units + config.reshards.size());
  }
  return config;
}

}  // namespace shardwise

using namespace shardwise;

const char* sw_preset_name(size_t index) {
  return index < kPresets.size() ? kPresets[index].name : nullptr;
}

const char* sw_preset_description(size_t index) {
  return index < kPresets.size() ? kPresets[index].description : nullptr;
}

sw_status sw_preset_apply(const char* name, sw_engine_options* options) {
  return guarded([&] {
    checked(options, "options");
    const std::string wanted = to_name(name, "name");
    const auto preset = std::find_if(kPresets.begin(), kPresets.end(),
                                     [&](const Preset& p) { return p.name == wanted; });
    require(preset != kPresets.end(), "there is no preset \"", wanted, "\", only ",
            joined(kPresets, ", ", &Preset::name));
    options->stage = preset->stage;
    options->reshard_after_forward = preset->reshards ? 1 : 0;
    options->prefetch = preset->saves_memory ? 0 : 1;
    options->move_params_to_cpu = options->move_grads_to_cpu = preset->saves_memory ? 1 : 0;
  });
}
