// The steps in which the machines' leaders compare a call, and gather its inputs if it is small.
#include "comm/multinode/agreement.hpp"

#include <bit>
#include <cstring>

namespace shardwise::multinode {
namespace {

size_t input_bytes(const Collective& call, int ranks) {
  return call.bytes() * (call.pattern().sliced_send ? ranks : 1);
}

}  // namespace

// Each step has room of its own, since the message before may still be on its way, or needed.
size_t Agreement::box_bytes(int machines) {
  return std::bit_width(static_cast<unsigned>(machines - 1)) * kMessageBytes;
}

Agreement::Agreement(ControlPlane& control, int rank)
    : control_(control),
      group_(control.group()),
      queue_(control.queue()),
      machines_(control.machines()),
      here_(machines_.of(rank)),
      capacity_(queue_.allows_shorter_sends() ? kMaxInputBytes : 0),
      starts_(machines_.count() + 1) {
  static_assert(kMaxInputBytes <= shm::kMailboxBytes);
}

void Agreement::start(const Collective& call, bool may_carry) {
  group_.begin(call);
  lay_out(call, may_carry);
  const bool is_leader = group_.rank() == 0;
  const int rank = machines_.members(here_)[group_.rank()];
  const size_t bytes = carries_inputs_ ? input_bytes(call, machines_.ranks()) : 0;
  if (!is_leader && bytes > 0 && call.sends(rank)) {
    std::memcpy(group_.outgoing(bytes), call.send, bytes);
  }
  group_.barrier();
  is_under_way_ = true;
  if (!is_leader) return;

  if (bytes > 0) collect_local_inputs(call);
  summary_ = {.first = {.machine = here_, .call = group_.own_signature()}, .differing = {}};
  is_held_back_ = true;
  if (!encloses_) start_first_step();
}

bool Agreement::enclose(int peer, ConstBuffer message) {
  const bool fits = is_held_back_ && has_room_for(message.bytes());
  if (!fits || peer != leader_after(machines_.count() - 1)) return false;
  start_first_step(message);
  return true;
}

bool Agreement::take_enclosed(int peer, Buffer message) const {
  if (group_.rank() != 0 || !has_room_for(message.bytes()) || peer != leader_after(1)) return false;
  copy_bytes(message.data, enclosed_, message.bytes());
  return true;
}

bool Agreement::has_room_for(size_t bytes) const { return encloses_ && bytes <= capacity_; }

void Agreement::finish() {
  if (!std::exchange(is_under_way_, false)) return;
  if (group_.rank() == 0) {
    start_first_step();
    control_.finish([this] { return group_.describe_collective(); }, Channel::kAgreement);
    if (!summary_.is_unanimous()) {
      const auto& [first, differing] = summary_;
      group_.raise_mismatch(machines_.leader(first.machine), first.call,
                            machines_.leader(differing.machine), differing.call);
    }
  }
  group_.barrier();
}

const std::byte* Agreement::input_of(int rank) const {
  const int distance = (machines_.of(rank) - here_ + machines_.count()) % machines_.count();
  return group_.incoming(0, starts_.back()) + starts_[distance] +
         machines_.local_rank(rank) * stride_;
}

// Decides whether the inputs are carried, and where each lies. If only the root sends, its input is
// all there is, and the stride is 0.
void Agreement::lay_out(const Collective& call, bool may_carry) {
  const bool only_root = call.pattern().root_sends;
  size_t each = round_up(input_bytes(call, machines_.ranks()), sizeof(int64_t));
  carries_inputs_ = each <= (may_carry ? capacity_ : 0) / (only_root ? 1 : machines_.ranks());
  encloses_ = !carries_inputs_ && machines_.count() > 1 && each <= capacity_ * machines_.ranks();
  if (!carries_inputs_) each = 0;
  stride_ = only_root ? 0 : each;
  for (int distance = 0; distance < machines_.count(); ++distance) {
    const int machine = (here_ + distance) % machines_.count();
    size_t senders = machines_.members(machine).size();
    if (only_root) senders = machines_.of(call.root) == machine ? 1 : 0;
    starts_[distance + 1] = starts_[distance] + senders * each;
  }
}

// Copies the inputs of this machine's ranks to the leader's next mailbox, on the leader.
void Agreement::collect_local_inputs(const Collective& call) {
  const size_t bytes = input_bytes(call, machines_.ranks());
  std::byte* inputs = group_.outgoing(starts_.back());
  for (int local = 0; local < group_.size(); ++local) {
    if (!call.sends(machines_.members(here_)[local])) continue;
    const void* input = local == 0 ? call.send : group_.incoming(local, bytes);
    std::memcpy(inputs + local * stride_, input, bytes);
  }
}

void Agreement::start_first_step(ConstBuffer enclosed) {
  if (std::exchange(is_held_back_, false)) start_step(1, 0, enclosed);
}

// Starts a step, which goes on to the next by itself. Its messages lie at `offset` in the boxes.
// The last step sends the inputs of only as many machines as its receiver lacks.
void Agreement::start_step(int distance, size_t offset, ConstBuffer enclosed) {
  if (distance >= machines_.count()) return;
  const int machines = std::min(distance, machines_.count() - distance);
  const ConstBuffer inputs{group_.outgoing(starts_.back()), starts_[machines], Dtype::kU8};
  const ConstBuffer body = carries_inputs_ ? inputs : enclosed;
  std::byte* message = queue_.outbox() + offset;
  if (capacity_ == 0) std::memset(message, 0, sizeof summary_);
  const size_t packed = summary_.pack(message);
  copy_bytes(message + packed, body.data, body.bytes());
  queue_.receive(leader_after(distance), Channel::kAgreement, queue_.inbox() + offset,
                 sizeof summary_ + capacity_, [this, distance, offset] {
                   take_message(distance, queue_.inbox() + offset);
                   start_step(2 * distance, offset + kMessageBytes);
                 });
  queue_.send(leader_after(machines_.count() - distance), Channel::kAgreement, message,
              capacity_ == 0 ? sizeof summary_ : packed + body.bytes());
}

// The inputs in a message have the layout that this rank expects only if the calls agree.
void Agreement::take_message(int distance, const std::byte* message) {
  Summary theirs;
  const std::byte* body = message + theirs.unpack(message);
  summary_.merge(theirs);
  if (distance == 1) enclosed_ = body;
  if (!summary_.is_unanimous()) return;
  const int end = std::min(2 * distance, machines_.count());
  std::memcpy(group_.outgoing(starts_.back()) + starts_[distance], body,
              starts_[end] - starts_[distance]);
}

int Agreement::leader_after(int distance) const {
  return machines_.leader((here_ + distance) % machines_.count());
}

size_t Agreement::Summary::pack(std::byte* message) const {
  size_t bytes = 0;
  for (const MachineCall* each : {&first, &differing}) {
    const size_t label = each->call.label_hash != 0 ? std::strlen(each->call.label.data()) + 1 : 0;
    std::memcpy(message + bytes, each, kBeforeLabel + label);
    bytes += kBeforeLabel + label;
  }
  return bytes;
}

size_t Agreement::Summary::unpack(const std::byte* message) {
  size_t bytes = 0;
  for (MachineCall* each : {&first, &differing}) {
    std::memcpy(static_cast<void*>(each), message + bytes, kBeforeLabel);
    bytes += kBeforeLabel;
    if (each->call.label_hash == 0) continue;
    const size_t label =
        strnlen(reinterpret_cast<const char*>(message + bytes), each->call.label.size() - 1);
    std::memcpy(each->call.label.data(), message + bytes, label);
    bytes += label + 1;
  }
  return bytes;
}

// The two sets may overlap. In the set that lacks the lowest machine, the lowest to differ from it
// is that set's `first` or, if that one agrees, its `differing`.
void Agreement::Summary::merge(const Summary& other) {
  const bool has_lowest = first.machine <= other.first.machine;
  Summary merged = has_lowest ? *this : other;
  const Summary& rest = has_lowest ? other : *this;
  const MachineCall& candidate =
      rest.first.call.agrees_with(merged.first.call) ? rest.differing : rest.first;
  if (candidate.machine >= 0 &&
      (merged.is_unanimous() || candidate.machine < merged.differing.machine)) {
    merged.differing = candidate;
  }
  *this = merged;
}

}  // namespace shardwise::multinode
