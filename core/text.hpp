// Joining words and numbers into messages.
#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace shardwise {

inline void append(std::string& text, std::string_view part) { text += part; }

// Appends a number. A float gets the fewest digits that tell it from every other.
template <class Number>
requires std::is_arithmetic_v<Number>
void append(std::string& text, Number number) {
  std::array<char, 32> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

// Concatenates strings and numbers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

// Returns `show(item)` of each item, with `between` between them.
template <class Items, class Show = std::identity>
std::string joined(const Items& items, std::string_view between, const Show& show = {}) {
  std::string text;
  for (std::string_view gap; const auto& item : items) {
    text += std::exchange(gap, between);
    append(text, std::invoke(show, item));
  }
  return text;
}

// Returns whether `text` is valid UTF-8, with no overlong form, no surrogate and nothing above
// U+10FFFF.
inline bool is_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    char32_t code = lead & 0x7F >> length;
    for (int more = 1; more < length; ++more, ++i) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      code = code << 6 | (text[i] & 0x3F);
    }
    const char32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
    if (length > 4 || code < least || code > 0x10FFFF || code >> 11 == 0xD800 >> 11) return false;
  }
  return true;
}

}  // namespace shardwise
