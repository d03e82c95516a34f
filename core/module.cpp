// Finds and loads the modules.
#include "core/module.hpp"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "core/error.hpp"

namespace shardwise {
namespace {

std::filesystem::path find_own_directory() noexcept {
  Dl_info info{};
  link_map* self = nullptr;
  dladdr1(reinterpret_cast<void*>(&find_own_directory), &info, reinterpret_cast<void**>(&self),
          RTLD_DL_LINKMAP);
  // The loader has no name for the program itself, which is where the static library is.
  const bool is_in_program = self == nullptr || *self->l_name == '\0';
  const char* file = is_in_program ? "/proc/self/exe" : self->l_name;
  std::error_code ignored;
  return std::filesystem::canonical(file, ignored).parent_path();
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
