#include "tests/api/functions.hpp"

namespace shardwise::test {
namespace {

template <class T>
Word to_word(T value) {
  if constexpr (std::is_pointer_v<T>) {
    using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
    const bool is_bytes =
        std::is_void_v<Target> || std::is_same_v<Target, char> || std::is_same_v<Target, uint8_t>;
    const Word::Kind kind = is_bytes ? Word::kAddress : Word::kPointer;
    return {std::is_function_v<Target> ? Word::kFunction : kind, reinterpret_cast<uint64_t>(value),
            0, 0};
  } else if constexpr (std::is_floating_point_v<T>) {
    return {Word::kReal, 0, 0, value};
  } else {
    // An enum's negative values are not for C++ to hold.
    return {std::is_signed_v<T> ? Word::kSigned : Word::kUnsigned, static_cast<uint64_t>(value),
            sizeof(T) == 8 ? UINT64_MAX : INT32_MAX, 0};
  }
}

template <class T>
T from_word(const Word& word) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(word.bits);  // NOLINT(performance-no-int-to-ptr)
  } else if constexpr (std::is_floating_point_v<T>) {
    return word.real;
  } else {
    return static_cast<T>(word.bits);
  }
}

template <class Result, class... Parameters>
Call call_of(Result (*function)(Parameters...), std::type_identity_t<Parameters>... arguments) {
  return {{to_word(arguments)...}, [function](const std::vector<Word>& words) {
            [[maybe_unused]] auto next = words.begin();
            const std::tuple<Parameters...> values{from_word<Parameters>(*next++)...};
            if constexpr (std::is_same_v<Result, sw_status>) return std::apply(function, values);
            std::apply(function, values);
            return SW_OK;
          }};
}

// The functions that destroy take their handle from the caller, unless it has been made NULL.
template <class Owner>
Call destroying(Owner owner) {
  const auto kept = std::make_shared<Owner>(std::move(owner));
  return {{to_word(kept->get())}, [kept](const std::vector<Word>& words) {
            kept->get_deleter()(words[0].bits != 0 ? kept->release() : nullptr);
            return SW_OK;
          }};
}

void* allocated(World& w) {
  void* memory = nullptr;
  sw::check(sw_comm_alloc(w.comm(), 8, &memory));
  return memory;
}

sw_op scaled_sum(World& w) {
  sw_op op = SW_OP_SUM;
  sw::check(sw_op_create_scaled_sum(w.comm(), 0.5, &op));
  return op;
}

// A single rank has no peer to post a message to.
sw::Request no_request(World& /*world*/) { return nullptr; }

sw_comm* in_group(World& w) {
  sw::check(sw_group_start(w.comm()));
  return w.comm();
}

sw_rpc_future* started(World& w) {
  sw_rpc_future** future = w.result<sw::RpcFuture>();
  sw_rpc_start(w.rpc(), "w", "echo", "hi", 2, 0, future);
  return *future;
}

const sw_sampler_state* sampler_state(World& w) {
  auto* state = w.keep<sw_sampler_state>(SW_SAMPLER_STATE_INIT);
  sw_sampler_save(w.sampler(), 0, 1, state);
  return state;
}

size_t local_bytes(World& w) {
  size_t bytes = 0;
  sw_engine_local_bytes(w.engine(), &bytes);
  return bytes;
}

const void* exported(World& w) {
  void* state = w.values();
  sw_engine_export(w.engine(), state, local_bytes(w), nullptr);
  return state;
}

sw_engine* in_scope(World& w) {
  sw_engine_gather_begin(w.engine(), 0, 1, nullptr);
  return w.engine();
}

const sw_update_args* update_args(World& w) {
  sw_tensor_list** grads = w.result<sw::TensorList>();
  sw::check(sw_tensor_list_create(w.context(), w.tensor(), 1, sizeof(sw_tensor), 0, grads));
  return w.keep<sw_update_args>({sizeof(sw_update_args), w.list(), *grads, nullptr, nullptr,
                                 nullptr, w.keep<int64_t>(), nullptr, nullptr});
}

constexpr size_t kCount = World::kCount;
constexpr size_t kBytes = World::kBytes;

#define FUNCTION(name, rules, ...)                                                          \
  {                                                                                         \
#name, rules,                                                                           \
        []([[maybe_unused]] World & w) { return call_of(name __VA_OPT__(, ) __VA_ARGS__); } \
  }
// One rank alone, or this engine, has no way to make this call.
#define REFUSED(status, name, rules, ...)                                      \
  {                                                                            \
#name, rules, [](World & w) { return call_of(name, __VA_ARGS__); }, status \
  }
#define DESTROY(name, owner)                                                 \
  {                                                                          \
#name, "!", []([[maybe_unused]] World & w) { return destroying(owner); } \
  }
#define GIVEN(type, macro) w.keep<type>(macro)

// clang-format off
const std::vector<Function> kFunctions = {
  // core.h
  FUNCTION(sw_bytes_append, "...", w.bytes(), "hi", 2),
  FUNCTION(sw_bytes_data, "!", w.bytes()),
  FUNCTION(sw_bytes_size, "!", w.bytes()),
  DESTROY(sw_bytes_destroy, sw::make<sw::Bytes>(sw_checkpoint_latest, w.path(""))),
  FUNCTION(sw_last_error, ""),
  FUNCTION(sw_version, ""),
  FUNCTION(sw_usable_cores, ""),
  FUNCTION(sw_defaults, "...", "SW_SGD_INIT", w.values(), sizeof(sw_optimizer)),
  FUNCTION(sw_info, ".", w.result<sw::Bytes>()),
  FUNCTION(sw_set_interrupt, "??", [](void*) { return 0; }, nullptr),
  FUNCTION(sw_stream_create, ".", w.result<sw::HostStream>()),
  DESTROY(sw_stream_destroy, sw::make_host_stream()),
  FUNCTION(sw_stream_enqueue, ".??", [](void*) {}, nullptr, w.stream()),
  FUNCTION(sw_stream_wait, "??", w.stream(), 100),

  // comm.h
  FUNCTION(sw_job_place, "..", w.keep<int>(), w.keep<int>()),
  FUNCTION(sw_comm_create, "?.", GIVEN(sw_comm_options, SW_COMM_OPTIONS_INIT), w.result<sw::Comm>()),
  DESTROY(sw_comm_destroy, sw::make_comm()),
  FUNCTION(sw_comm_rank, "!", w.comm()),
  FUNCTION(sw_comm_size, "!", w.comm()),
  FUNCTION(sw_comm_device_index, "!", w.comm()),
  FUNCTION(sw_comm_interface, "..", w.comm(), w.result<sw::Bytes>()),
  FUNCTION(sw_comm_split, ".??.", w.comm(), 0, 0, w.result<sw::Comm>()),
  FUNCTION(sw_comm_alloc, "...", w.comm(), 8, w.keep<void*>()),
  FUNCTION(sw_comm_free, ".?", w.comm(), allocated(w)),
  FUNCTION(sw_comm_abort, ".", w.comm()),
  FUNCTION(sw_comm_check, ".", w.comm()),
  FUNCTION(sw_comm_wait, ".", w.comm()),
  FUNCTION(sw_all_reduce, "......?", w.values(), w.values(), kCount, SW_F32, SW_OP_SUM, w.comm(), w.stream()),
  FUNCTION(sw_reduce_scatter, "......?", w.values(), w.values(), kCount, SW_F32, SW_OP_SUM, w.comm(), w.stream()),
  FUNCTION(sw_all_gather, ".....?", w.values(), w.values(), kCount, SW_F32, w.comm(), w.stream()),
  FUNCTION(sw_broadcast, "......?", w.values(), w.values(), kCount, SW_F32, 0, w.comm(), w.stream()),
  FUNCTION(sw_reduce, ".......?", w.values(), w.values(), kCount, SW_F32, SW_OP_SUM, 0, w.comm(), w.stream()),
  FUNCTION(sw_gather, "......?", w.values(), w.values(), kCount, SW_F32, 0, w.comm(), w.stream()),
  FUNCTION(sw_scatter, "......?", w.values(), w.values(), kCount, SW_F32, 0, w.comm(), w.stream()),
  FUNCTION(sw_all_to_all, ".....?", w.values(), w.values(), kCount, SW_F32, w.comm(), w.stream()),
  FUNCTION(sw_op_create_scaled_sum, ".?.", w.comm(), 0.5, w.keep<sw_op>()),
  FUNCTION(sw_op_destroy, "..", w.comm(), scaled_sum(w)),
  FUNCTION(sw_all_to_all_v, "..?..?..?", w.values(), w.keep<size_t>(kCount), w.keep<size_t>(), w.values(), w.keep<size_t>(kCount), w.keep<size_t>(), SW_F32, w.comm(), w.stream()),
  FUNCTION(sw_all_gather_v, "...?..?", w.values(), w.values(), w.keep<size_t>(kCount), w.keep<size_t>(), SW_F32, w.comm(), w.stream()),
  FUNCTION(sw_reduce_scatter_v, "..?....?", w.values(), w.keep<size_t>(kCount), w.keep<size_t>(), w.values(), SW_F32, SW_OP_SUM, w.comm(), w.stream()),
  FUNCTION(sw_gather_v, "....?...?", w.values(), kCount, w.values(), w.keep<size_t>(kCount), w.keep<size_t>(), SW_F32, 0, w.comm(), w.stream()),
  FUNCTION(sw_scatter_v, "..?.....?", w.values(), w.keep<size_t>(kCount), w.keep<size_t>(), w.values(), kCount, SW_F32, 0, w.comm(), w.stream()),
  FUNCTION(sw_barrier, ".?", w.comm(), w.stream()),
  FUNCTION(sw_barrier_named, "..?", "name", w.comm(), w.stream()),
  REFUSED(SW_ERROR_ARGUMENT, sw_send, ".....?", w.values(), kCount, SW_F32, 0, w.comm(), w.stream()),
  REFUSED(SW_ERROR_ARGUMENT, sw_recv, ".....?", w.values(), kCount, SW_F32, 0, w.comm(), w.stream()),
  FUNCTION(sw_send_recv, "........?", w.values(), kCount, 0, w.values(), kCount, 0, SW_F32, w.comm(), w.stream()),
  FUNCTION(sw_group_start, ".", w.comm()),
  FUNCTION(sw_group_end, ".", in_group(w)),
  REFUSED(SW_ERROR_ARGUMENT, sw_isend, "....?.?.", w.values(), kCount, SW_F32, 0, 0, w.comm(), w.stream(), w.result<sw::Request>()),
  REFUSED(SW_ERROR_ARGUMENT, sw_irecv, "....?.?.", w.values(), kCount, SW_F32, 0, 0, w.comm(), w.stream(), w.result<sw::Request>()),
  REFUSED(SW_ERROR_ARGUMENT, sw_request_wait, ".?", no_request(w).get(), 0),
  DESTROY(sw_request_destroy, no_request(w)),

  // kernels.h
  FUNCTION(sw_context_create, "?.", GIVEN(sw_context_options, SW_CONTEXT_OPTIONS_INIT), w.result<sw::Context>()),
  DESTROY(sw_context_destroy, sw::make_context()),
  FUNCTION(sw_assign_buckets, "...?..", w.tensor(), 1, sizeof(sw_tensor), 8, w.keep<size_t>(), w.keep<size_t>()),
  FUNCTION(sw_tensor_list_create, "......", w.context(), w.tensor(), 1, sizeof(sw_tensor), 1, w.result<sw::TensorList>()),
  DESTROY(sw_tensor_list_destroy, sw::make_tensor_list(w.context(), {*w.tensor()})),
  FUNCTION(sw_tensor_list_offset, "...", w.list(), 1, w.keep<size_t>()),
  FUNCTION(sw_encoded_bytes, "...", SW_CODEC_INT8, 100, w.keep<size_t>()),
  FUNCTION(sw_encode, "......?", w.context(), w.values(), 1, SW_F32, SW_CODEC_INT8, w.keep<std::array<float, 17>>(), w.stream()),
  FUNCTION(sw_decode, "......?", w.context(), w.values(), 1, SW_F32, SW_CODEC_INT4, w.keep<std::array<float, 9>>(), w.stream()),
  FUNCTION(sw_flatten, "....??", w.list(), w.values(), SW_F32, 2, 1, w.stream()),
  FUNCTION(sw_unflatten, "....??", w.list(), w.values(), SW_F32, 2, 1, w.stream()),
  FUNCTION(sw_norm, ".?.??", w.list(), 2, w.keep<double>(), w.comm(), w.stream()),
  FUNCTION(sw_clip_by_norm, "..??", w.list(), w.keep<double>(), 1, w.stream()),
  FUNCTION(sw_clip_by_value, ".??", w.list(), 1, w.stream()),
  FUNCTION(sw_update, "..??", update_args(w), GIVEN(sw_optimizer, SW_SGD_INIT), GIVEN(sw_clipping, SW_CLIPPING_INIT), w.stream()),

  // engine.h
  FUNCTION(sw_preset_name, "?", 1),
  FUNCTION(sw_preset_description, "?", 1),
  FUNCTION(sw_preset_apply, "..", "zero1", GIVEN(sw_engine_options, SW_ENGINE_OPTIONS_INIT)),
  FUNCTION(sw_engine_create, "....?.", w.comm(), w.param(), 1, sizeof(sw_param), GIVEN(sw_engine_options, SW_ENGINE_OPTIONS_INIT), w.result<sw::Engine>()),
  DESTROY(sw_engine_destroy, sw::make_engine(w.comm(), {*w.param()})),
  FUNCTION(sw_engine_acquire, "...???", w.engine(), 0, SW_FORWARD, w.values(), w.keep<void*>(), w.stream()),
  FUNCTION(sw_engine_release, "...?", w.in_backward(), 0, SW_BACKWARD, w.stream()),
  FUNCTION(sw_engine_weights, "...", w.in_backward(), 0, w.keep<void*>()),
  FUNCTION(sw_engine_locate, "....", w.engine(), 0, w.keep<size_t>(), w.keep<size_t>()),
  FUNCTION(sw_engine_sync_buffers, ".?", w.engine(), w.stream()),
  FUNCTION(sw_engine_grad_buffer, "...??", w.in_backward(), 0, w.keep<void*>(), w.keep<int>(), w.stream()),
  FUNCTION(sw_engine_add_grad, "....?", w.in_backward(), 0, w.values(), SW_F32, w.stream()),
  FUNCTION(sw_engine_grad_ready, "..?", w.in_backward(), 0, w.stream()),
  FUNCTION(sw_engine_add_grads, "....?", w.in_backward(), w.keep<sw_gradient>({0, w.values(), SW_F32, 1}), 1, sizeof(sw_gradient), w.stream()),
  FUNCTION(sw_engine_grad_bucket, "...", w.engine(), 0, w.keep<size_t>()),
  FUNCTION(sw_engine_join, ".?", w.engine(), w.stream()),
  FUNCTION(sw_engine_backward_end, ".?", w.engine(), w.stream()),
  FUNCTION(sw_engine_grad_order, "..", w.external_engine(), w.keep<size_t>()),
  FUNCTION(sw_engine_find_used, ".!?", w.engine(), w.keep<uint8_t>(1), w.stream()),
  FUNCTION(sw_engine_grad_norms, ".!?", w.engine(), w.keep<double>(), w.stream()),
  FUNCTION(sw_engine_edit_grads, ".??", w.external_engine(), w.keep<uint8_t>(1), w.stream()),
  FUNCTION(sw_engine_drop_grad, "..?", w.engine(), 0, w.stream()),
  FUNCTION(sw_engine_free_grads, ".?", w.engine(), w.stream()),
  FUNCTION(sw_engine_announce_pass, ".?", w.engine(), 1),
  FUNCTION(sw_engine_has_missed_pass, ".?.", w.engine(), 1, w.keep<int>()),
  FUNCTION(sw_engine_set_sync, ".?", w.engine(), 1),
  FUNCTION(sw_engine_add_weight, "..", w.engine(), 1),
  FUNCTION(sw_engine_next_batch, ".?.", w.engine(), 1, w.keep<int>()),
  FUNCTION(sw_engine_end_batches, ".", w.engine()),
  FUNCTION(sw_engine_loss_scale, "..", w.engine(), w.keep<const float*>()),
  FUNCTION(sw_engine_unscale, "..?", w.after_backward(), w.keep(2.0F), w.stream()),
  FUNCTION(sw_engine_get_optimizer, "...", w.engine(), 0, GIVEN(sw_optimizer, SW_ADAMW_INIT)),
  FUNCTION(sw_engine_set_optimizer, "...", w.engine(), 0, GIVEN(sw_optimizer, SW_ADAMW_INIT)),
  FUNCTION(sw_engine_step, ".??", w.after_backward(), GIVEN(sw_clipping, SW_CLIPPING_INIT), w.stream()),
  FUNCTION(sw_engine_norm, ".??", w.after_backward(), w.keep<double>(), w.stream()),
  FUNCTION(sw_engine_clip, ".??", w.after_norm(), GIVEN(sw_clipping, SW_CLIPPING_INIT), w.stream()),
  FUNCTION(sw_engine_update, ".??", w.after_norm(), GIVEN(sw_clipping, SW_CLIPPING_INIT), w.stream()),
  FUNCTION(sw_engine_skip, ".?", w.after_norm(), w.stream()),
  FUNCTION(sw_engine_wait, ".?", w.after_norm(), GIVEN(sw_step_report, SW_STEP_REPORT_INIT)),

  // state.h
  FUNCTION(sw_engine_add_state, "..", w.external_engine(), "velocity"),
  FUNCTION(sw_engine_shard, "....", w.engine(), 0, "master", GIVEN(sw_shard, SW_SHARD_INIT)),
  FUNCTION(sw_engine_reconcile, ".?", w.engine(), w.stream()),
  FUNCTION(sw_engine_read, ".....?", w.engine(), 0, "master", w.values(), kBytes, w.stream()),
  FUNCTION(sw_engine_get_tensor, "......?", w.engine(), 0, "master", w.values(), kBytes, 0, w.stream()),
  FUNCTION(sw_engine_set_tensor, "......?", w.engine(), 0, "master", w.values(), kBytes, 0, w.stream()),
  FUNCTION(sw_engine_gather_begin, ".???", w.engine(), 0, 1, w.stream()),
  FUNCTION(sw_engine_gather_end, ".?", in_scope(w), w.stream()),
  FUNCTION(sw_engine_local_bytes, "..", w.engine(), w.keep<size_t>()),
  FUNCTION(sw_engine_export, "...?", w.engine(), w.values(), local_bytes(w), w.stream()),
  FUNCTION(sw_engine_import, "...?", w.engine(), exported(w), local_bytes(w), w.stream()),

  // insight.h
  FUNCTION(sw_engine_memory, "..", w.engine(), GIVEN(sw_memory_report, SW_MEMORY_REPORT_INIT)),
  FUNCTION(sw_engine_profile, ".?", w.engine(), 1),
  FUNCTION(sw_engine_phase, "...", w.engine(), SW_PHASE_NORM, GIVEN(sw_phase_report, SW_PHASE_REPORT_INIT)),
  FUNCTION(sw_engine_write_trace, ".!", w.engine(), w.path("trace")),
  FUNCTION(sw_plan, "...?....", w.param(), 1, sizeof(sw_param), GIVEN(sw_engine_options, SW_ENGINE_OPTIONS_INIT), SW_DEVICE_CUDA, 8, GIVEN(sw_memory_report, SW_MEMORY_REPORT_INIT), w.keep<uint64_t>()),
  FUNCTION(sw_plan_machines, "...?.....", w.param(), 1, sizeof(sw_param), GIVEN(sw_engine_options, SW_ENGINE_OPTIONS_INIT), SW_DEVICE_CUDA, 8, 4, GIVEN(sw_memory_report, SW_MEMORY_REPORT_INIT), w.keep<uint64_t>()),
  FUNCTION(sw_plan_snapshot, "...?...", w.param(), 1, sizeof(sw_param), GIVEN(sw_engine_options, SW_ENGINE_OPTIONS_INIT), 8, 4, w.keep<uint64_t>()),

  // checkpoint.h
  FUNCTION(sw_checkpoint_save, ".!??", w.engine(), w.path("new"), GIVEN(sw_save_options, SW_SAVE_OPTIONS_INIT), w.stream()),
  FUNCTION(sw_checkpoint_wait, ".?", w.engine(), 1),
  FUNCTION(sw_checkpoint_frozen_checksum, "..?", w.engine(), w.keep<uint64_t>(), w.stream()),
  FUNCTION(sw_checkpoint_load, "..???", w.engine(), w.path("saved"), GIVEN(sw_load_options, SW_LOAD_OPTIONS_INIT), w.result<sw::Bytes>(), w.stream()),
  FUNCTION(sw_checkpoint_check_path, ".", w.path("new")),
  FUNCTION(sw_checkpoint_latest, "..", w.path(""), w.result<sw::Bytes>()),
  FUNCTION(sw_checkpoint_open, "..", w.path("saved"), w.result<sw::Checkpoint>()),
  DESTROY(sw_checkpoint_destroy, sw::open_checkpoint(w.path("saved"))),
  FUNCTION(sw_checkpoint_ranks, "!", w.checkpoint()),
  FUNCTION(sw_checkpoint_params, "....", w.checkpoint(), w.keep<const sw_param*>(), w.keep<size_t>(), w.keep<size_t>()),
  FUNCTION(sw_checkpoint_read, "....", w.checkpoint(), w.param()->name, w.values(), kBytes),
  FUNCTION(sw_checkpoint_blob, "..?..", w.checkpoint(), "blob", 0, w.keep<const void*>(), w.keep<size_t>()),
  FUNCTION(sw_checkpoint_describe, ".?.", w.checkpoint(), 1, w.keep<const char*>()),
  FUNCTION(sw_checkpoint_verify, ".??", w.checkpoint(), [](void*, uint64_t, uint64_t) { return 0; }, nullptr),
  FUNCTION(sw_checkpoint_consolidate, ".!?", w.checkpoint(), w.path("whole"), GIVEN(sw_consolidate_options, SW_CONSOLIDATE_OPTIONS_INIT)),

  // snapshot.h
  FUNCTION(sw_snapshot, ".????", w.engine(), w.path("new"), GIVEN(sw_save_options, SW_SAVE_OPTIONS_INIT), w.keep<int>(), w.stream()),
  FUNCTION(sw_resume, ".!?.?", w.engine(), w.path("saved"), GIVEN(sw_load_options, SW_LOAD_OPTIONS_INIT), w.result<sw::Checkpoint>(), w.stream()),
  FUNCTION(sw_resume_find, ".!.?", w.comm(), w.path("saved"), w.result<sw::Bytes>(), w.result<sw::Bytes>()),
  FUNCTION(sw_should_stop, "..", w.comm(), w.keep<int>()),
  FUNCTION(sw_heartbeat, ""),

  // sampler.h
  FUNCTION(sw_sampler_create, "..??.", kCount, 0, 1, GIVEN(sw_sampler_options, SW_SAMPLER_OPTIONS_INIT), w.result<sw::Sampler>()),
  DESTROY(sw_sampler_destroy, sw::make_sampler(kCount, 0, 1)),
  FUNCTION(sw_sampler_set_epoch, ".?", w.sampler(), 0),
  FUNCTION(sw_sampler_wrap, "...?", w.sampler(), w.keep<int64_t>(), kCount, w.comm()),
  FUNCTION(sw_sampler_measure, "..", w.sampler(), GIVEN(sw_sampler_lengths, SW_SAMPLER_LENGTHS_INIT)),
  FUNCTION(sw_sampler_indices, "....", w.sampler(), 1, 2, w.keep<int64_t>()),
  FUNCTION(sw_sampler_batch, "....", w.sampler(), 1, w.keep<int64_t>(), w.keep<size_t>()),
  FUNCTION(sw_sampler_next_batch, "...", w.sampler(), w.keep<int64_t>(), w.keep<size_t>()),
  FUNCTION(sw_sampler_save, "..?.", w.sampler(), 0, 1, GIVEN(sw_sampler_state, SW_SAMPLER_STATE_INIT)),
  FUNCTION(sw_sampler_resume, "..", w.sampler(), sampler_state(w)),
  FUNCTION(sw_gather_results, "....?.?.", w.keep<int64_t>(), w.values(), 1, 4, w.values(), 1, w.keep<size_t>(), w.comm()),

  // rpc.h
  FUNCTION(sw_rpc_create, "....?.", w.comm(), w.function(), 1, sizeof(sw_rpc_function), GIVEN(sw_rpc_options, SW_RPC_OPTIONS_INIT), w.result<sw::Rpc>()),
  FUNCTION(sw_rpc_shutdown, ".?", w.rpc(), 0),
  DESTROY(sw_rpc_destroy, sw::make_rpc(w.comm(), {*w.function()})),
  FUNCTION(sw_rpc_worker_name, "!?", w.rpc(), 0),
  FUNCTION(sw_rpc_call, ".....??", w.rpc(), "w", "echo", "hi", 2, 0, w.result<sw::Bytes>()),
  FUNCTION(sw_rpc_start, ".....?.", w.rpc(), "w", "echo", "hi", 2, 0, w.result<sw::RpcFuture>()),
  FUNCTION(sw_rpc_wait, ".??", started(w), 100, w.result<sw::Bytes>()),
  DESTROY(sw_rpc_future_destroy, sw::make<sw::RpcFuture>(sw_rpc_start, w.rpc(), "w", "echo", "", 0, 0)),
  FUNCTION(sw_rpc_barrier, ".??.?", w.rpc(), "name", w.keep<const char*>("w"), 1, 0),

  // spawn.h
  FUNCTION(sw_spawn, ".?.???", [](void*, int, sw_bytes*) { return 0; }, nullptr, 1, GIVEN(sw_spawn_options, SW_SPAWN_OPTIONS_INIT), w.result<sw::Bytes>(), w.keep<int>()),
};
// clang-format on

}  // namespace

const std::vector<Function>& all_functions() { return kFunctions; }

}  // namespace shardwise::test
