// sw_defaults, which gives the values of the headers' initializer macros to languages that cannot
// expand them.
#include "api/boundary.hpp"

using namespace shardwise;

namespace {

// Copies `defaults` into the caller's struct of `size` bytes. Returns true, which ends the search
// for the macro below.
template <class T>
bool write_defaults(T defaults, void* options, size_t size) {
  T* result = &deref(static_cast<T*>(options), "options");
  check_size<T>(size, "options", "size");
  std::memset(options, 0, size);
  result->struct_size = size;
  // Only the caller knows the strides of its own arrays.
  if constexpr (std::is_same_v<T, sw_save_options>) {
    defaults.blob_stride = defaults.buffer_stride = 0;
  } else if constexpr (std::is_same_v<T, sw_load_options>) {
    defaults.rename_stride = 0;
  }
  fill_in(result, defaults);
  return true;
}

}  // namespace

sw_status sw_defaults(const char* name, void* options, size_t size) {
  return guarded([&] {
    const std::string wanted = to_name(name, "name");
#define SW_TRY(type, macro) (wanted == #macro && write_defaults<type>(macro, options, size))
    const bool is_known =
        SW_TRY(sw_save_options, SW_SAVE_OPTIONS_INIT) ||
        SW_TRY(sw_load_options, SW_LOAD_OPTIONS_INIT) ||
        SW_TRY(sw_consolidate_options, SW_CONSOLIDATE_OPTIONS_INIT) ||
        SW_TRY(sw_store, SW_STORE_INIT) || SW_TRY(sw_transport, SW_TRANSPORT_INIT) ||
        SW_TRY(sw_comm_options, SW_COMM_OPTIONS_INIT) || SW_TRY(sw_scaler, SW_SCALER_INIT) ||
        SW_TRY(sw_allocator, SW_ALLOCATOR_INIT) ||
        SW_TRY(sw_engine_options, SW_ENGINE_OPTIONS_INIT) ||
        SW_TRY(sw_step_report, SW_STEP_REPORT_INIT) ||
        SW_TRY(sw_memory_report, SW_MEMORY_REPORT_INIT) ||
        SW_TRY(sw_phase_report, SW_PHASE_REPORT_INIT) ||
        SW_TRY(sw_context_options, SW_CONTEXT_OPTIONS_INIT) ||
        SW_TRY(sw_optimizer, SW_ADAMW_INIT) || SW_TRY(sw_optimizer, SW_ADAM_INIT) ||
        SW_TRY(sw_optimizer, SW_SGD_INIT) || SW_TRY(sw_optimizer, SW_EXTERNAL_INIT) ||
        SW_TRY(sw_clipping, SW_CLIPPING_INIT) || SW_TRY(sw_update_args, SW_UPDATE_ARGS_INIT) ||
        SW_TRY(sw_rpc_options, SW_RPC_OPTIONS_INIT) ||
        SW_TRY(sw_sampler_options, SW_SAMPLER_OPTIONS_INIT) ||
        SW_TRY(sw_sampler_lengths, SW_SAMPLER_LENGTHS_INIT) ||
        SW_TRY(sw_sampler_state, SW_SAMPLER_STATE_INIT) ||
        SW_TRY(sw_spawn_options, SW_SPAWN_OPTIONS_INIT) || SW_TRY(sw_shard, SW_SHARD_INIT);
    require(is_known, "this library has no macro \"", wanted, "\"");
  });
}
