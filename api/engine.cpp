#include "api/config.hpp"
#include "api/handles.hpp"
#include "sharding/agreement.hpp"

using namespace shardwise;

namespace {

Pass to_pass(const sw_pass& pass) { return to_enum<Pass>(pass, SW_BACKWARD, "sw_pass"); }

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
      return to_config(params, count, stride, o, comm->device().kind());
    });
    result = new sw_engine(*comm, std::move(config), stream);
  });
}

void sw_engine_destroy(sw_engine* engine) {
  if (engine != nullptr && !engine->origin.is_inherited()) delete engine;
}

sw_status sw_engine_acquire(sw_engine* engine, size_t unit, sw_pass pass, void* into,
                            void** address, sw_stream stream) {
  return guarded([&] {
    if (address != nullptr) cleared(address, "address");
    void* result = deref(engine, "engine").passes().acquire(unit, to_pass(pass), into, {stream});
    if (address != nullptr) *address = result;
  });
}

sw_status sw_engine_release(sw_engine* engine, size_t unit, sw_pass pass, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").passes().release(unit, to_pass(pass), {stream}); });
}

sw_status sw_engine_weights(sw_engine* engine, size_t param, void** weights) {
  return guarded([&] {
    void*& result = cleared(weights, "weights");
    result = deref(engine, "engine").state_calls().weights(param);
  });
}

sw_status sw_engine_locate(const sw_engine* engine, size_t param, size_t* offset_bytes,
                           size_t* unit_bytes) {
  return guarded([&] {
    std::tie(deref(offset_bytes, "offset_bytes"), deref(unit_bytes, "unit_bytes")) =
        deref(engine, "engine").passes().locate(param);
  });
}

sw_status sw_engine_sync_buffers(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").state_calls().sync_buffers({stream}); });
}

sw_status sw_engine_grad_buffer(sw_engine* engine, size_t param, void** grad, int* add,
                                sw_stream stream) {
  return guarded([&] {
    void*& result = cleared(grad, "grad");
    const auto destination =
        deref(engine, "engine").passes().grad_buffer(param, !aligned(add, "add"), {stream});
    result = destination.buffer.data;
    if (add != nullptr) *add = destination.add ? 1 : 0;
  });
}

sw_status sw_engine_add_grad(sw_engine* engine, size_t param, const void* grad, sw_dtype dtype,
                             sw_stream stream) {
  return guarded(
      [&] { deref(engine, "engine").passes().add_grad(param, grad, to_dtype(dtype), {stream}); });
}

sw_status sw_engine_grad_ready(sw_engine* engine, size_t param, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").passes().grad_ready(param, {stream}); });
}

sw_status sw_engine_add_grads(sw_engine* engine, const sw_gradient* grads, size_t count,
                              size_t stride, sw_stream stream) {
  return guarded([&] {
    const auto to_gradient = [](const sw_gradient& given) {
      return Gradient{given.param, given.data, to_dtype(given.dtype), given.is_ready != 0};
    };
    deref(engine, "engine")
        .passes()
        .add_grads(read_array(grads, count, stride, "grads", to_gradient), {stream});
  });
}

sw_status sw_engine_grad_bucket(const sw_engine* engine, size_t param, size_t* bucket) {
  return guarded(
      [&] { deref(bucket, "bucket") = deref(engine, "engine").passes().grad_bucket(param); });
}

sw_status sw_engine_backward_end(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").passes().backward_end({stream}); });
}

sw_status sw_engine_grad_order(const sw_engine* engine, size_t* order) {
  return guarded([&] {
    const std::vector<size_t>& learned = deref(engine, "engine").passes().grad_order();
    std::copy(learned.begin(), learned.end(), &deref(order, "order"));
  });
}

sw_status sw_engine_find_used(sw_engine* engine, uint8_t* used, sw_stream stream) {
  return guarded(
      [&] { deref(engine, "engine").steps().find_used(&deref(used, "used"), {stream}); });
}

sw_status sw_engine_grad_norms(sw_engine* engine, double* norms, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").reads().grad_norms(norms, {stream}); });
}

sw_status sw_engine_edit_grads(sw_engine* engine, const uint8_t* used, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().edit_grads(used, {stream}); });
}

sw_status sw_engine_drop_grad(sw_engine* engine, size_t param, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").passes().drop_grad(param, {stream}); });
}

sw_status sw_engine_free_grads(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().free_grads({stream}); });
}

sw_status sw_engine_announce_pass(sw_engine* engine, uint64_t position) {
  return guarded([&] { deref(engine, "engine").announce_pass(position); });
}

sw_status sw_engine_has_missed_pass(sw_engine* engine, uint64_t position, int* missed) {
  return guarded([&] {
    int& result = deref(missed, "missed");
    result = deref(engine, "engine").has_missed_pass(position) ? 1 : 0;
  });
}

sw_status sw_engine_set_sync(sw_engine* engine, int sync) {
  return guarded([&] { deref(engine, "engine").passes().set_sync(sync != 0); });
}

sw_status sw_engine_add_weight(sw_engine* engine, double weight) {
  return guarded([&] { deref(engine, "engine").passes().add_weight(weight); });
}

sw_status sw_engine_next_batch(sw_engine* engine, int has_batch, int* any) {
  return guarded([&] {
    int& result = deref(any, "any");
    result = deref(engine, "engine").passes().next_batch(has_batch != 0) ? 1 : 0;
  });
}

sw_status sw_engine_end_batches(sw_engine* engine) {
  return guarded([&] { deref(engine, "engine").passes().end_batches(); });
}

sw_status sw_engine_loss_scale(const sw_engine* engine, const float** scale) {
  return guarded([&] { deref(scale, "scale") = &deref(engine, "engine").steps().scaler()->scale; });
}

sw_status sw_engine_unscale(sw_engine* engine, const float* scale, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().unscale(scale, {stream}); });
}

sw_status sw_engine_get_optimizer(const sw_engine* engine, size_t group, sw_optimizer* optimizer) {
  return guarded([&] {
    checked(optimizer, "optimizer");
    fill_in(optimizer, to_c(deref(engine, "engine").steps().optimizer(group)));
  });
}

sw_status sw_engine_set_optimizer(sw_engine* engine, size_t group, const sw_optimizer* optimizer) {
  return guarded(
      [&] { deref(engine, "engine").steps().set_optimizer(group, to_optimizer(optimizer)); });
}

sw_status sw_engine_step(sw_engine* engine, const sw_clipping* clipping, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().step(to_clipping(clipping), {stream}); });
}

sw_status sw_engine_norm(sw_engine* engine, double* norm, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().norm(norm, {stream}); });
}

sw_status sw_engine_clip(sw_engine* engine, const sw_clipping* clipping, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().clip(to_clipping(clipping), {stream}); });
}

sw_status sw_engine_update(sw_engine* engine, const sw_clipping* clipping, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().update(to_clipping(clipping), {stream}); });
}

sw_status sw_engine_skip(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").steps().skip({stream}); });
}

sw_status sw_engine_join(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").join({stream}); });
}

sw_status sw_engine_wait(sw_engine* engine, sw_step_report* report) {
  return guarded([&] {
    if (report != nullptr) checked(report, "report");
    deref(engine, "engine").wait();
    if (report == nullptr) return;
    const StepReport step = engine->steps().report(report->stepped);
    fill_in(report,
            {0, step.clip_result.norm, step.clip_result.overflow ? 1 : 0,
             step.clip_result.skip ? 1 : 0, step.normalizer, step.loss_scale, report->stepped});
  });
}
