#include "sharding/engine.hpp"

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "sharding/agreement.hpp"

using namespace shardwise;

struct sw_engine : Engine {
  using Engine::Engine;
};

namespace {

Param to_param(const sw_param& param) {
  require(param.name != nullptr && *param.name != '\0', "it has no name");
  require(strnlen(param.name, kMaxNameBytes + 1) <= kMaxNameBytes, "its name is past the limit of ",
          kMaxNameBytes, " bytes");
  require(param.ndim >= 0 && param.ndim <= kMaxDimensions, "ndim must be from 0 to ",
          kMaxDimensions, ", but is ", param.ndim);
  require(param.ndim == 0 || param.shape != nullptr, "shape is NULL");
  return {param.name,
          to_dtype(param.dtype),
          {param.shape, param.shape + param.ndim},
          param.group,
          param.data};
}

std::vector<Optimizer> to_groups(const sw_engine_options& options) {
  if (options.groups == nullptr && options.group_count == 0) {
    const sw_optimizer defaults = SW_ADAMW_INIT;
    return {to_optimizer(&defaults)};
  }
  require(options.group_count > 0, "groups is set, but group_count is 0");
  return read_array(options.groups, options.group_count,
                    checked(options.groups, "groups").struct_size, "groups",
                    [](const sw_optimizer& group) { return to_optimizer(&group); });
}

}  // namespace

sw_status sw_engine_create(sw_comm* comm, const sw_param* params, size_t count, size_t stride,
                           const sw_engine_options* options, sw_engine** engine) {
  return guarded([&] {
    sw_engine*& result = cleared(engine, "engine");
    Stream stream;
    Config config = agree_on_config(deref(comm, "comm"), [&] {
      const sw_engine_options o = with_defaults(options, SW_ENGINE_OPTIONS_INIT, "options");
      stream = {o.stream};
      comm->device().check(stream);
      return Config{read_array(params, count, stride, "params", to_param),
                    to_groups(o),
                    o.stage,
                    o.bucket_bytes,
                    o.norm_type,
                    o.write_back != 0};
    });
    result = new sw_engine(*comm, std::move(config), stream);
  });
}

void sw_engine_destroy(sw_engine* engine) { delete engine; }

sw_status sw_engine_weights(sw_engine* engine, size_t param, const void** weights) {
  return guarded([&] { deref(weights, "weights") = deref(engine, "engine").weights(param); });
}

sw_status sw_engine_grad_buffer(sw_engine* engine, size_t param, void** grad, int* add,
                                sw_stream stream) {
  return guarded([&] {
    void*& result = cleared(grad, "grad");
    const auto destination = deref(engine, "engine").grad_buffer(param, add == nullptr, {stream});
    result = destination.buffer.data;
    if (add != nullptr) *add = destination.add ? 1 : 0;
  });
}

sw_status sw_engine_add_grad(sw_engine* engine, size_t param, const void* grad, sw_dtype dtype,
                             sw_stream stream) {
  return guarded([&] { deref(engine, "engine").add_grad(param, grad, to_dtype(dtype), {stream}); });
}

sw_status sw_engine_grad_ready(sw_engine* engine, size_t param, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").grad_ready(param, {stream}); });
}

sw_status sw_engine_backward_end(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").backward_end({stream}); });
}

sw_status sw_engine_set_optimizer(sw_engine* engine, size_t group, const sw_optimizer* optimizer) {
  return guarded([&] { deref(engine, "engine").set_optimizer(group, to_optimizer(optimizer)); });
}

sw_status sw_engine_step(sw_engine* engine, const sw_clipping* clipping, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").step(to_clipping(clipping), {stream}); });
}

sw_status sw_engine_norm(sw_engine* engine, double* norm, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").norm(norm, {stream}); });
}

sw_status sw_engine_update(sw_engine* engine, const sw_clipping* clipping, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").update(to_clipping(clipping), {stream}); });
}

sw_status sw_engine_skip(sw_engine* engine) {
  return guarded([&] { deref(engine, "engine").skip(); });
}

sw_status sw_engine_wait(sw_engine* engine, sw_step_report* report) {
  return guarded([&] {
    if (report != nullptr) checked(report, "report");
    deref(engine, "engine").wait();
    if (report == nullptr) return;
    const Verdict verdict = engine->verdict();
    report->norm = verdict.norm;
    report->overflow = verdict.skip ? 1 : 0;
  });
}

sw_status sw_engine_memory(const sw_engine* engine, sw_memory_report* report) {
  return guarded([&] {
    checked(report, "report");
    const MemoryUse use = deref(engine, "engine").memory();
    *report = {report->struct_size, use.weights, use.gradients, use.optimizer};
  });
}
