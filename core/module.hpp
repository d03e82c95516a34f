// A module is a shared library beside the main one that holds the code that needs CUDA, MPI or UCX.
// It is loaded on first use, so the main library loads on a machine that has none of them.
#pragma once

#include <string>

// Marks a module's entry point. It has C linkage, so it gives its result through a reference.
#define SW_MODULE_API extern "C" __attribute__((visibility("default")))

namespace shardwise {

bool has_module(const std::string& name);

// Returns a symbol of module `name`, which stays loaded. Throws kUnavailable with the reason if it
// cannot be loaded.
void* module_symbol(const std::string& name, const char* symbol);

}  // namespace shardwise

// An entry point of a module, with the type of its declaration.
#define SW_MODULE_FUNCTION(name, function) \
  reinterpret_cast<decltype(&(function))>(::shardwise::module_symbol(name, #function))
