// A send or a receive that has been posted.
#pragma once

#include "comm/exchange.hpp"
#include "comm/messages/link.hpp"
#include "core/device.hpp"

namespace shardwise::messages {

// A user's tags are not negative. These two are for the messages of an Exchange.
constexpr int64_t kOrderedTag = -1;
constexpr int64_t kCollectiveTag = -2;

// Where a message's data is, and so what moves it.
enum class Path : uint8_t { kHost, kGpu, kNoData };

struct Request {
  Transfer transfer;
  int64_t tag = kOrderedTag;
  Path path = Path::kHost;
  // The name of the collective that it is part of, or empty.
  std::string label = {};
  // If it is not null, the buffer may be used only once this is reached. After a launch on a GPU it
  // marks the end of the message.
  std::unique_ptr<Event> event = nullptr;

  // The rest belongs to the Messenger, and is guarded by its mutex.

  // The offer that this send has made, or that this receive has matched.
  Note offer = {};
  // The only kind of note that the peer may send about it now.
  std::optional<Note::Kind> awaited = {};
  bool is_launched = false;
  bool is_done = false;
  // Why it is done, if it has failed.
  std::optional<Error> error = {};
  size_t bytes_moved = 0;
  // The seconds that callers have waited for it since it last made progress.
  double waited = 0;
  // When `waited` last grew, so that threads that wait together count the time once.
  Stopwatch since_counted = {};
  // Whether the peer has been told that this receive has waited for long.
  bool has_complained = false;

  std::string describe() const { return transfer.describe() + describe_tag(tag); }
  static std::string describe_tag(int64_t tag) { return tag >= 0 ? cat(" with tag ", tag) : ""; }
};

using RequestPtr = std::shared_ptr<Request>;

}  // namespace shardwise::messages
