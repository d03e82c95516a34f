// Command-line options that take one of a few names.
#pragma once

#include <CLI/CLI.hpp>

namespace shardwise::cli {

// Adds an option that sets `value` to the entry of `choices` that the user names.
template <class T>
CLI::Option* add_choice(CLI::App& command, const char* name, const char* help, T& value,
                        const std::map<std::string, T>& choices) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto choose = [&value, choices](const std::string& chosen) { value = choices.at(chosen); };
  return command.add_option_function<std::string>(name, choose, help)->check(CLI::IsMember(names));
}

}  // namespace shardwise::cli
