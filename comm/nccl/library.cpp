// Loads NCCL at run time, and finds its functions.
#include "comm/nccl/library.hpp"

#include <dlfcn.h>

namespace shardwise::nccl {
namespace {

// The first release with non-blocking communicators, and the first with ncclCommRevoke.
constexpr int kOldestVersion = 21400;
constexpr int kVersionWithRevoke = 22807;

Library load() {
  void* handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(Status::kUnavailable, "cannot load NCCL: ", dlerror(),
         ". Install it, or add its folder to LD_LIBRARY_PATH.");
  }
  const auto find = [handle]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) fail(Status::kUnavailable, "this NCCL has no ", name);
  };

  Library nccl{};
  Result (*get_version)(int*) = nullptr;
  find(get_version, "ncclGetVersion");
  get_version(&nccl.version);
  if (nccl.version < kOldestVersion) {
    fail(Status::kUnavailable, "this NCCL is older than 2.14, the oldest that Shardwise can use");
  }
  find(nccl.get_unique_id, "ncclGetUniqueId");
  find(nccl.comm_init_rank_config, "ncclCommInitRankConfig");
  find(nccl.comm_get_async_error, "ncclCommGetAsyncError");
  find(nccl.comm_finalize, "ncclCommFinalize");
  find(nccl.comm_destroy, "ncclCommDestroy");
  find(nccl.comm_abort, "ncclCommAbort");
  if (nccl.version >= kVersionWithRevoke) find(nccl.comm_revoke, "ncclCommRevoke");
  find(nccl.get_error_string, "ncclGetErrorString");
  find(nccl.get_last_error, "ncclGetLastError");
  find(nccl.group_start, "ncclGroupStart");
  find(nccl.group_end, "ncclGroupEnd");
  find(nccl.all_reduce, "ncclAllReduce");
  find(nccl.reduce_scatter, "ncclReduceScatter");
  find(nccl.reduce, "ncclReduce");
  find(nccl.all_gather, "ncclAllGather");
  find(nccl.broadcast, "ncclBroadcast");
  find(nccl.send, "ncclSend");
  find(nccl.recv, "ncclRecv");
  return nccl;
}

}  // namespace

const Library& Library::get() {
  static const Library library = load();
  return library;
}

std::string Library::version_text() const {
  return cat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace shardwise::nccl
