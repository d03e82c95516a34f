// Every function of the C API, with arguments that it accepts.
#pragma once

#include "tests/api/world.hpp"

namespace shardwise::test {

// One argument, whatever its type. A kAddress points to bytes, and a kPointer to anything else.
struct Word {
  enum Kind { kPointer, kAddress, kFunction, kSigned, kUnsigned, kReal } kind;

  uint64_t bits;
  uint64_t largest;
  double real;
};

struct Call {
  std::vector<Word> words;
  // What does not return a status gives SW_OK.
  std::function<sw_status(const std::vector<Word>&)> make;
};

struct Function {
  std::string name;
  // A character for each argument. '.': NULL and huge values are errors. '?': they need not be.
  // '!': only NULL is safe to try, since the function has no way to refuse a wrong handle.
  std::string rules;
  std::function<Call(World&)> prepare;
  // What the call returns as it is.
  sw_status status = SW_OK;
};

const std::vector<Function>& all_functions();

}  // namespace shardwise::test
