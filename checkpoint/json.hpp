// Helpers for building JSON, and for parsing JSON that comes from a file and so may be anything.
#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/tensor_file.hpp"

namespace shardwise::checkpoint {

using Json = nlohmann::json;

constexpr int kMaxDepth = 16;
constexpr size_t kMaxGroups = size_t{1} << 14;
constexpr size_t kMaxValues = size_t{1} << 21;

// Builds an object. The JSON library's own constructor from a list leaks if memory runs out midway.
template <class Tree = Json>
Tree object_of(std::initializer_list<std::pair<const char*, std::type_identity_t<Tree>>> members) {
  Tree object = Tree::object();
  for (const auto& [key, value] : members) object[key] = value;
  return object;
}

// Compares without allocating. The JSON library's `==` allocates, and cannot throw.
inline bool is_text(const Json& value, std::string_view text) {
  return value.is_string() && value.get_ref<const std::string&>() == text;
}

// Empties a tree without allocating. The JSON library's destructor allocates for any tree that is
// not empty, and so ends the process if memory runs out there.
inline void free_tree(Json& tree) {
  if (!tree.is_structured()) return;
  for (Json& child : tree) free_tree(child);
  tree.clear();
}

// Parses JSON within bounds, so that it takes little memory and nothing that walks it runs out of
// stack. `take` gets each object in the list "parameters" as it is parsed, in place of the tree.
inline Json parse_tree(std::string_view text,
                       const std::function<void(const Json&)>& take = nullptr) {
  using Event = Json::parse_event_t;
  struct Size {
    size_t containers = 0;
    size_t values = 0;
  } size, before_item;
  bool in_list = false;
  return Json::parse(text, [&](int depth, Event event, Json& json) {
    if (event == Event::key && depth == 1) in_list = take && is_text(json, "parameters");
    const bool is_item = in_list && depth == 2;
    if (is_item && event == Event::object_start) before_item = size;
    size.containers += event == Event::object_start || event == Event::array_start ? 1 : 0;
    require_file(depth <= kMaxDepth, "its nesting is past the limit of ", kMaxDepth);
    ++size.values;
    require_file(size.containers <= 2 * kMaxGroups && size.values <= kMaxValues,
                 "it has too many values");
    if (!is_item || event != Event::object_end) return true;
    take(json);
    free_tree(json);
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
