// One of each handle on a single rank, each made when it is first asked for.
#pragma once

#include <deque>

#include "tests/checkpoint/support.hpp"

namespace shardwise::test {

class World {
 public:
  static constexpr size_t kCount = 4;
  static constexpr size_t kBytes = kCount * sizeof(float);

  // `folder` has a checkpoint "saved" of the engine, once `save` has been called for it.
  explicit World(const fs::path& folder, int stage = 3) : folder_(folder), stage_(stage) {}
  static void save(const fs::path& folder) {
    World world(folder);
    sw::check(sw_checkpoint_save(world.engine(), world.path("saved"), nullptr, nullptr));
  }

  // These live as long as the world, with room behind them for being misaligned.
  template <class T>
  T* keep(T value = {}) {
    return new (room_.emplace_back().data()) T(value);
  }
  float* values() { return keep<float>(); }
  const char* path(const char* name) { return paths_.emplace_back(folder_ / name).c_str(); }

  // A place for a new handle, which is destroyed with the world.
  template <class Owner>
  typename Owner::pointer* result() {
    auto* place = keep<typename Owner::pointer>();
    results_.emplace_back(nullptr, [place](void* /*nothing*/) { const Owner owner(*place); });
    return place;
  }

  const sw_tensor* tensor() { return keep(sw_tensor{values(), kCount, SW_F32, 0}); }
  const sw_param* param() {
    return keep(sw_param{"w", SW_F32, 1, keep<int64_t>(kCount), nullptr, 0, 0, nullptr, {}, 0});
  }
  const sw_rpc_function* function() {
    const auto echo = [](void* /*context*/, const sw_rpc_request* request, sw_bytes* reply) -> int {
      return sw_bytes_append(reply, request->data, request->bytes);
    };
    return keep(sw_rpc_function{"echo", echo, nullptr});
  }

  sw_stream stream() { return made(stream_, sw_stream_create); }
  sw_comm* comm() { return made(comm_, sw_comm_create, nullptr); }
  sw_context* context() { return made(context_, sw_context_create, nullptr); }
  sw_checkpoint* checkpoint() { return made(checkpoint_, sw_checkpoint_open, path("saved")); }
  sw_sampler* sampler() { return made(sampler_, sw_sampler_create, kCount, 0, 1, nullptr); }
  sw_bytes* bytes() { return made(bytes_, sw_checkpoint_latest, folder_.c_str()); }
  sw_tensor_list* list() {
    return made(list_, sw_tensor_list_create, context(), tensor(), 1, sizeof(sw_tensor), 0);
  }
  sw_rpc* rpc() {
    const sw_rpc_options options{sizeof options, "w", 1, 100, 0};
    return made(rpc_, sw_rpc_create, comm(), function(), 1, sizeof(sw_rpc_function), &options);
  }
  sw_engine* engine() {
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.stage = stage_;
    options.weighted = 1;
    return made(engine_, sw_engine_create, comm(), param(), 1, sizeof(sw_param), &options);
  }

  // Of stage 2, with the caller's optimizer, after a pass.
  sw_engine* external_engine() {
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.groups = keep<sw_optimizer>(SW_EXTERNAL_INIT);
    options.group_count = 1;
    sw_engine** engine = result<sw::Engine>();
    sw::check(sw_engine_create(comm(), param(), 1, sizeof(sw_param), &options, engine));
    sw::check(sw_engine_backward_end(*engine, nullptr));
    sw::check(sw_engine_skip(*engine, nullptr));
    return *engine;
  }

  // The engine after some calls, as far as their order allows.
  sw_engine* in_backward() {
    sw_engine_acquire(engine(), 0, SW_BACKWARD, nullptr, nullptr, nullptr);
    return engine();
  }
  sw_engine* after_backward() {
    sw_engine_add_grad(in_backward(), 0, values(), SW_F32, nullptr);
    sw_engine_add_weight(engine(), 1);
    sw_engine_release(engine(), 0, SW_BACKWARD, nullptr);
    sw_engine_backward_end(engine(), nullptr);
    return engine();
  }
  sw_engine* after_norm() {
    sw_engine_norm(after_backward(), nullptr, nullptr);
    return engine();
  }

 private:
  struct alignas(256) Room : std::array<char, 4096> {};

  template <class Owner, class Create, class... Arguments>
  static typename Owner::pointer made(Owner& owner, Create create, Arguments... arguments) {
    if (!owner) owner = sw::make<Owner>(create, arguments...);
    return owner.get();
  }

  fs::path folder_;
  int stage_;
  std::deque<Room> room_;
  std::deque<fs::path> paths_;
  sw::HostStream stream_;
  sw::Comm comm_;
  sw::Context context_;
  sw::Checkpoint checkpoint_;
  sw::Sampler sampler_;
  sw::Bytes bytes_;
  sw::TensorList list_;
  sw::Rpc rpc_;
  sw::Engine engine_;
  std::vector<std::shared_ptr<void>> results_;
};

}  // namespace shardwise::test
