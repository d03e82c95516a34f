// Lets processes of one machine count as being on several, without the right to make namespaces.
#pragma once

#include <optional>

namespace shardwise::test {

// If set, this process shares memory only with those that have the same number. It reaches the
// others over local sockets.
inline std::optional<int> pretended_machine;

}  // namespace shardwise::test
