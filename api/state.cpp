// Implements include/shardwise/state.h.
#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "checkpoint/local_state.hpp"

using namespace shardwise;
using namespace shardwise::checkpoint;

namespace {

StateCalls& state_of(sw_engine* engine) { return deref(engine, "engine").state_calls(); }

}  // namespace

sw_status sw_engine_add_state(sw_engine* engine, const char* name) {
  return guarded([&] { state_of(engine).add_state(to_name(name, "name")); });
}

sw_status sw_engine_shard(sw_engine* engine, size_t param, const char* tensor, sw_shard* shard) {
  return guarded([&] {
    checked(shard, "shard");
    const ShardView own = deref(engine, "engine").reads().shard(param, to_name(tensor, "tensor"));
    fill_in(shard,
            {.struct_size = 0,
             .data = own.values.data,
             .first = own.first,
             .count = own.values.count,
             .dtype = static_cast<sw_dtype>(own.values.encoding.dtype),
             .device = own.is_on_host ? SW_DEVICE_HOST : static_cast<sw_device>(engine->device())});
  });
}

sw_status sw_engine_read(sw_engine* engine, size_t param, const char* tensor, void* values,
                         size_t bytes, sw_stream stream) {
  return guarded([&] {
    deref(engine, "engine")
        .reads()
        .read(param, to_name(tensor, "tensor"), {values, bytes}, {stream});
  });
}

sw_status sw_engine_reconcile(sw_engine* engine, sw_stream stream) {
  return guarded([&] { state_of(engine).reconcile({stream}); });
}

sw_status sw_engine_get_tensor(sw_engine* engine, size_t param, const char* tensor, void* values,
                               size_t bytes, int root, sw_stream stream) {
  return guarded([&] {
    state_of(engine).get_tensor(param, to_name(tensor, "tensor"), {values, bytes}, root, {stream});
  });
}

sw_status sw_engine_set_tensor(sw_engine* engine, size_t param, const char* tensor,
                               const void* values, size_t bytes, int root, sw_stream stream) {
  return guarded([&] {
    state_of(engine).set_tensor(param, to_name(tensor, "tensor"), {values, bytes}, root, {stream});
  });
}

sw_status sw_engine_gather_begin(sw_engine* engine, size_t unit, int writable, sw_stream stream) {
  static_assert(SW_ALL_UNITS == FullWeights::kAllUnits);  // NOLINT(misc-redundant-expression)
  return guarded([&] { state_of(engine).gather_begin(unit, writable != 0, {stream}); });
}

sw_status sw_engine_gather_end(sw_engine* engine, sw_stream stream) {
  return guarded([&] { state_of(engine).gather_end({stream}); });
}

sw_status sw_engine_local_bytes(sw_engine* engine, size_t* bytes) {
  return guarded([&] { deref(bytes, "bytes") = local_state_bytes(state_of(engine)); });
}

sw_status sw_engine_export(sw_engine* engine, void* state, size_t bytes, sw_stream stream) {
  return guarded([&] {
    export_local_state(state_of(engine), {static_cast<std::byte*>(state), bytes}, {stream});
  });
}

sw_status sw_engine_import(sw_engine* engine, const void* state, size_t bytes, sw_stream stream) {
  return guarded([&] {
    import_local_state(state_of(engine), {static_cast<const std::byte*>(state), bytes}, {stream});
  });
}
