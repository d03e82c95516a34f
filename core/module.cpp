// Finds and loads the modules.
#include "core/module.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "core/error.hpp"

namespace shardwise {
namespace {

std::filesystem::path find_own_directory() noexcept {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&find_own_directory), &self);
  std::error_code ignored;
  return std::filesystem::canonical(self.dli_fname, ignored).parent_path();
}

// The library's folder is found at load time, because its path may be relative and the program may
// change directory.
const std::filesystem::path own_directory = find_own_directory();

// Returns a module's file. Its name has the version, because a module's interface is private C++
// that may change in any release.
std::filesystem::path path_of(const std::string& name) {
  return own_directory / cat("libshardwise-", name, "-" SHARDWISE_VERSION ".so");
}

}  // namespace

bool has_module(const std::string& name) { return std::filesystem::exists(path_of(name)); }

void* module_symbol(const std::string& name, const char* symbol) {
  const std::filesystem::path path = path_of(name);
  if (!has_module(name)) {
    fail(Status::kUnavailable, "this build of Shardwise has no ", name, " module (", path.native(),
         " does not exist)");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = library != nullptr ? dlsym(library, symbol) : nullptr;
  if (address == nullptr) {
    fail(Status::kUnavailable, "cannot load the ", name, " module: ", dlerror());
  }
  return address;
}

}  // namespace shardwise
