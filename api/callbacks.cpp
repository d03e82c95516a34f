#include "api/callbacks.hpp"

#include <mutex>

namespace shardwise {
namespace {

// Whether it is done.
bool outcome_of(sw_status status, std::string_view callback) {
  if (status == SW_OK || status == SW_PENDING) return status == SW_OK;
  if (status == SW_ERROR_PEER) fail(Status::kPeer, callback, " has lost the other rank");
  fail(Status::kSystem, callback, " returned status ", static_cast<int>(status));
}

class CallbackStore final : public bootstrap::Store {
 public:
  explicit CallbackStore(const sw_store& store) : store_(store) {
    require(store.set != nullptr && store.get != nullptr, "the store's set or get is NULL");
  }

  void set(const std::string& key, std::span<const std::byte> value) override {
    outcome_of(store_.set(store_.context, key.c_str(), value.data(), value.size()),
               "the store's set");
  }

  bool get(const std::string& key, std::span<std::byte> value) override {
    return outcome_of(store_.get(store_.context, key.c_str(), value.data(), value.size()),
                      "the store's get");
  }

 private:
  sw_store store_;
};

class CallbackWire final : public Wire {
 public:
  explicit CallbackWire(const sw_transport& transport) : t_(transport) {
    require(t_.send != nullptr && t_.receive != nullptr && t_.test != nullptr,
            "the transport's send, receive or test is NULL");
  }

  const char* name() const override { return "the caller's transport"; }

  void* start(const Message& m) override {
    const std::lock_guard lock(mutex_);
    void* request = nullptr;
    outcome_of(m.is_send ? t_.send(t_.context, m.data, m.bytes, m.peer, m.tag, &request)
                         : t_.receive(t_.context, m.data, m.bytes, m.peer, m.tag, &request),
               m.is_send ? "the transport's send" : "the transport's receive");
    return request;
  }

  bool test(void* request) override {
    const std::lock_guard lock(mutex_);
    return outcome_of(t_.test(t_.context, request), "the transport's test");
  }

 private:
  sw_transport t_;
  std::mutex mutex_;
};

class CallbackAllocator final : public Allocator {
 public:
  explicit CallbackAllocator(const sw_allocator& allocator) : a_(allocator) {
    require(a_.allocate != nullptr && a_.release != nullptr,
            "the allocator's allocate or release is NULL");
  }

  void* allocate(size_t bytes, size_t unit, Stream stream) override {
    void* data = nullptr;
    if (a_.allocate(a_.context, bytes, unit, stream.handle, &data) != SW_OK || data == nullptr) {
      fail(Status::kMemory, "the allocator could not give ", bytes, " bytes");
    }
    if (reinterpret_cast<uintptr_t>(data) % 16 == 0) return data;
    release(data, unit, stream);
    fail(Status::kArgument, "the allocator gave memory that is not aligned to 16 bytes");
  }

  void release(void* data, size_t unit, Stream stream) override {
    a_.release(a_.context, data, unit, stream.handle);
  }

  void trim() override {
    if (a_.trim != nullptr) a_.trim(a_.context);
  }

 private:
  sw_allocator a_;
};

}  // namespace

std::shared_ptr<Allocator> to_allocator(const sw_allocator* allocator) {
  static_assert(Allocator::kNoUnit == SW_NO_UNIT);
  if (allocator == nullptr) return nullptr;
  return std::make_shared<CallbackAllocator>(checked(allocator, "allocator"));
}

std::unique_ptr<bootstrap::Store> to_store(const sw_store* store) {
  return store != nullptr ? std::make_unique<CallbackStore>(checked(store, "store")) : nullptr;
}

std::shared_ptr<Wire> to_wire(const sw_transport* transport) {
  if (transport == nullptr) return nullptr;
  return std::make_shared<CallbackWire>(checked(transport, "transport"));
}

}  // namespace shardwise
