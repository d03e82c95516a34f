// Parsing JSON that comes from a file, and so may be anything.
#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/tensor_file.hpp"

namespace shardwise::checkpoint {

using Json = nlohmann::json;

constexpr int kMaxDepth = 16;
constexpr size_t kMaxGroups = size_t{1} << 14;
constexpr size_t kMaxValues = size_t{1} << 21;

// The library's own constructor from a list leaks if memory runs out midway.
template <class Tree = Json>
Tree object_of(std::initializer_list<std::pair<const char*, std::type_identity_t<Tree>>> members) {
  Tree object = Tree::object();
  for (const auto& [key, value] : members) object[key] = value;
  return object;
}

// Bounds the tree, so that it takes little memory and nothing that walks it runs out of stack.
// `take` gets each object in the list "parameters" as soon as it is parsed, and the tree does not.
inline Json parse_tree(std::string_view text,
                       const std::function<void(const Json&)>& take = nullptr) {
  using Event = Json::parse_event_t;
  struct Size {
    size_t containers = 0;
    size_t values = 0;
  } size, before_item;
  bool in_list = false;
  return Json::parse(text, [&](int depth, Event event, Json& json) {
    if (event == Event::key && depth == 1) in_list = take && json == "parameters";
    const bool is_item = in_list && depth == 2;
    if (is_item && event == Event::object_start) before_item = size;
    size.containers += event == Event::object_start || event == Event::array_start ? 1 : 0;
    demand(depth <= kMaxDepth, "its nesting is past the limit of ", kMaxDepth);
    demand(size.containers <= 2 * kMaxGroups && ++size.values <= kMaxValues,
           "it has too many values");
    if (!is_item || event != Event::object_end) return true;
    take(json);
    size = before_item;
    return false;
  });
}

// Turns every complaint of the JSON library and of our checks into one about a file.
template <class Read>
auto as_file_errors(const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail(Status::kFile, message.substr(message.find(' ') + 1, 300));
  } catch (const Error& error) {
    fail(Status::kFile, error.what());
  }
}

}  // namespace shardwise::checkpoint
