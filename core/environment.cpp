// Reads and checks environment variables.
#include "core/environment.hpp"

#include <cstdlib>

#include "core/error.hpp"

namespace shardwise {
namespace {

template <class Number>
std::optional<Number> parse(const std::string& text) {
  Number number{};
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<std::string> env_text(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  const std::string text = value;
  constexpr const char* kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string::npos) return std::nullopt;
  return text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

std::optional<int> env_integer(const char* name, int least, int most) {
  const auto text = env_text(name);
  if (!text) return std::nullopt;
  const auto number = parse<int>(*text);
  require(number && *number >= least && *number <= most, name, " is \"", *text,
          "\", but must be a whole number from ", least, " to ", most);
  return number;
}

std::optional<double> env_seconds(const char* name) {
  const auto text = env_text(name);
  if (!text) return std::nullopt;
  const auto number = parse<double>(*text);
  require(number && *number > 0, name, " is \"", *text,
          "\", but must be a positive number of seconds");
  return number;
}

}  // namespace shardwise
