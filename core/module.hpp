// Modules are libraries beside this one that hold what needs CUDA or MPI, so that it loads without.
#pragma once

#include <string>

// Marks a module's entry point.
#define SW_MODULE_API extern "C" __attribute__((visibility("default")))

namespace shardwise {

bool has_module(const std::string& name);

// Loads module `name` for good, or throws kUnavailable with the reason.
void* module_symbol(const std::string& name, const char* symbol);

}  // namespace shardwise

// An entry point of a module, with the type of its declaration.
#define SW_MODULE_FUNCTION(name, function) \
  reinterpret_cast<decltype(&(function))>(::shardwise::module_symbol(name, #function))
