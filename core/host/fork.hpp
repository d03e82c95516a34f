// What a fork does to the library's objects: the child has their memory, but not their threads.
#pragma once

namespace shardwise {

// Remembers the process that made it.
class Origin {
 public:
  Origin();
  bool is_inherited() const;

 private:
  int forks_;
};

// A socket that a child kept would hide its parent's death from the other end. So forked children
// close those that are listed here. Unlist one before closing it.
void close_in_children(int fd);
void unlist(int fd);

}  // namespace shardwise
