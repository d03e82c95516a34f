// Keeps the calls of an open group, and runs them at its end.
#include "comm/call_group.hpp"

#include <set>

namespace shardwise {

void CallGroup::start() {
  comm_.check();
  ++depth_;
  comm_.set_open_group(true);
}

void CallGroup::submit(std::vector<Call> calls, Stream stream) {
  comm_.device().check(stream);
  for (const Call& call : calls) std::visit([&](const auto& each) { comm_.validate(each); }, call);
  if (depth_ > 0) kept_.reserve(2 * kept_.size() + calls.size());  // All are kept, or none.
  for (Call& call : calls) {
    if (depth_ == 0) run(call, stream);
    if (depth_ > 0) kept_.push_back({std::move(call), stream});
  }
}

void CallGroup::run(const Call& call, Stream stream) {
  if (const auto* collective = std::get_if<Collective>(&call))
    return comm_.run(*collective, stream);
  comm_.exchange(std::get<Exchange>(call), stream);
}

void CallGroup::end() {
  if (depth_ == 0) {
    fail(Status::kOrder, "rank ", comm_.rank(), " called sw_group_end without sw_group_start");
  }
  if (depth_ > 1) {
    --depth_;
    return;
  }
  Exchange messages;
  std::vector<const Kept*> collectives;
  std::set<void*> streams;
  for (const Kept& kept : kept_) {
    const auto* exchange = std::get_if<Exchange>(&kept.call);
    if (exchange == nullptr || !exchange->label.empty()) {
      collectives.push_back(&kept);
      continue;
    }
    messages.transfers.insert(messages.transfers.end(), exchange->transfers.begin(),
                              exchange->transfers.end());
    streams.insert(kept.stream.handle);
  }
  const std::vector<Kept> all = std::exchange(kept_, {});  // It holds what `collectives` points to.
  depth_ = 0;
  comm_.set_open_group(false);

  check_no_overlap(messages, comm_.rank());
  match_own_transfers(messages, comm_.rank());
  for (const Kept* kept : collectives) run(kept->call, kept->stream);
  if (streams.empty()) return;
  // The exchange runs on one stream. An empty one orders each other stream before it and after it.
  const Stream chosen{streams.extract(std::prev(streams.end())).value()};
  for (void* other : streams) comm_.exchange({}, {other});
  comm_.exchange(messages, chosen);
  for (void* other : streams) comm_.exchange({}, {other});
}

}  // namespace shardwise
