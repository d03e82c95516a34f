#include "api/boundary.hpp"
#include "api/handles.hpp"

using namespace shardwise;

sw_status sw_engine_add_state(sw_engine* engine, const char* name) {
  return guarded([&] { deref(engine, "engine").add_state(to_name(name, "name")); });
}

sw_status sw_engine_shard(sw_engine* engine, size_t param, const char* tensor, sw_shard* shard) {
  return guarded([&] {
    checked(shard, "shard");
    const ShardView own = deref(engine, "engine").shard(param, to_name(tensor, "tensor"));
    fill_in(shard, {0, own.values.data, own.first, own.values.count,
                    static_cast<sw_dtype>(own.values.dtype),
                    own.is_on_host ? SW_DEVICE_HOST : static_cast<sw_device>(engine->device())});
  });
}

sw_status sw_engine_reconcile(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").reconcile({stream}); });
}

sw_status sw_engine_get_tensor(sw_engine* engine, size_t param, const char* tensor, void* values,
                               size_t bytes, int root, sw_stream stream) {
  return guarded([&] {
    deref(engine, "engine")
        .get_tensor(param, to_name(tensor, "tensor"), {values, bytes}, root, {stream});
  });
}

sw_status sw_engine_set_tensor(sw_engine* engine, size_t param, const char* tensor,
                               const void* values, size_t bytes, int root, sw_stream stream) {
  return guarded([&] {
    deref(engine, "engine")
        .set_tensor(param, to_name(tensor, "tensor"), {values, bytes}, root, {stream});
  });
}

sw_status sw_engine_gather_begin(sw_engine* engine, size_t unit, int writable, sw_stream stream) {
  static_assert(SW_ALL_UNITS == FullWeights::kAllUnits);  // NOLINT(misc-redundant-expression)
  return guarded([&] { deref(engine, "engine").gather_begin(unit, writable != 0, {stream}); });
}

sw_status sw_engine_gather_end(sw_engine* engine, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").gather_end({stream}); });
}

sw_status sw_engine_local_bytes(sw_engine* engine, size_t* bytes) {
  return guarded([&] { deref(bytes, "bytes") = deref(engine, "engine").local_bytes(); });
}

sw_status sw_engine_export(sw_engine* engine, void* state, size_t bytes, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").export_state({state, bytes}, {stream}); });
}

sw_status sw_engine_import(sw_engine* engine, const void* state, size_t bytes, sw_stream stream) {
  return guarded([&] { deref(engine, "engine").import_state({state, bytes}, {stream}); });
}
