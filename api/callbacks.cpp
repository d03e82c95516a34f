// Adapts a caller's tables of callbacks to the library's interfaces: store, wire and allocator.
#include "api/callbacks.hpp"

#include <mutex>

namespace shardwise {
namespace {

// Returns whether a callback's work is done, or throws if its status is an error.
bool is_done(sw_status status, std::string_view callback) {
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
    is_done(store_.set(store_.context, key.c_str(), value.data(), value.size()), "the store's set");
  }

  bool get(const std::string& key, std::span<std::byte> value) override {
    return is_done(store_.get(store_.context, key.c_str(), value.data(), value.size()),
                   "the store's get");
  }

 private:
  sw_store store_;
};

class CallbackWire final : public Wire {
 public:
  explicit CallbackWire(const sw_transport& transport) : table_(transport) {
    require(table_.send != nullptr && table_.receive != nullptr && table_.test != nullptr,
            "the transport's send, receive or test is NULL");
  }

  const char* name() const override { return "the caller's transport"; }

  void* start(const Message& m) override {
    const std::lock_guard lock(mutex_);
    void* request = nullptr;
    is_done(m.is_send ? table_.send(table_.context, m.data, m.bytes, m.peer, m.tag, &request)
                      : table_.receive(table_.context, m.data, m.bytes, m.peer, m.tag, &request),
            m.is_send ? "the transport's send" : "the transport's receive");
    return request;
  }

  bool test(void* request) override {
    const std::lock_guard lock(mutex_);
    return is_done(table_.test(table_.context, request), "the transport's test");
  }

 private:
  sw_transport table_;
  std::mutex mutex_;
};

class CallbackAllocator final : public Allocator {
 public:
  explicit CallbackAllocator(const sw_allocator& allocator) : table_(allocator) {
    require(table_.allocate != nullptr && table_.release != nullptr,
            "the allocator's allocate or release is NULL");
  }

  void* allocate(size_t bytes, size_t unit, Stream stream) override {
    void* data = nullptr;
    if (table_.allocate(table_.context, bytes, unit, stream.handle, &data) != SW_OK ||
        data == nullptr) {
      fail(Status::kMemory, "the allocator could not give ", bytes, " bytes");
    }
    if (reinterpret_cast<uintptr_t>(data) % 16 == 0) return data;
    release(data, unit, stream);
    fail(Status::kArgument, "the allocator gave memory that is not aligned to 16 bytes");
  }

  void release(void* data, size_t unit, Stream stream) override {
    table_.release(table_.context, data, unit, stream.handle);
  }

  void trim() override {
    if (table_.trim != nullptr) table_.trim(table_.context);
  }

 private:
  sw_allocator table_;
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
