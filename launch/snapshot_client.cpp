#include "launch/snapshot_client.hpp"

#include <algorithm>
#include <climits>

#include "comm/membership.hpp"
#include "core/interruption.hpp"

namespace shardwise::launch {
namespace {

constexpr size_t kMaxAnswerBytes = size_t{64} << 20;

// A store tells its clients apart by their ranks in its service, which must not be a machine's.
int random_client_rank() {
  return kMaxRanks + static_cast<int>(net::Token::random().id() % (INT_MAX - kMaxRanks));
}

void read_at(const Descriptor& file, uint64_t offset, std::span<std::byte> into) {
  while (!into.empty()) {
    const ssize_t got = pread(file.get(), into.data(), into.size(), offset);
    if (got <= 0) fail(Status::kFile, "the snapshot is cut short");
    into = into.subspan(got);
    offset += got;
  }
}

}  // namespace

SnapshotClient::SnapshotClient(StoreDirectory directory, double timeout,
                               std::function<void()> check)
    : directory_(std::move(directory)), timeout_(timeout), check_(std::move(check)) {}

int SnapshotClient::reserve(int machine, const PartInfo& part, const std::string& folder,
                            const std::vector<int64_t>& kept) {
  return net::Unpacker(call(machine, net::Frame::of(kReserve, part, folder, kept))).take<int>();
}

Descriptor SnapshotClient::open_slot(int slot) const {
  const std::string path = cat("/proc/", directory_.supervisor, "/fd/", slot);
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) fail_system("open the launcher's memory for snapshots");
  return file;
}

void SnapshotClient::write(int machine, const PartName& name, std::span<const std::byte> bytes) {
  for (uint64_t offset = 0; offset < bytes.size(); offset += kMaxTransferBytes) {
    call(machine, net::Frame::of(kWrite, name, offset,
                                 net::as_text(bytes).substr(offset, kMaxTransferBytes)));
  }
}

void SnapshotClient::complete(int machine, const PartName& name) {
  call(machine, net::Frame::of(kComplete, name));
}

std::vector<ListedPart> SnapshotClient::list() {
  std::vector<ListedPart> parts;
  for (const int machine : directory_.machines) {
    const std::string answer = call(machine, net::Frame::of(kList));
    std::ranges::move(parse_listing(answer, machine), std::back_inserter(parts));
  }
  return parts;
}

SnapshotClient::OpenPart SnapshotClient::open(const PartName& name, int holder) {
  for (const int machine : {directory_.machine, holder}) {
    if (std::ranges::count(directory_.machines, machine) == 0) continue;
    const std::string answer = call(machine, net::Frame::of(kFind, name));
    if (answer.empty()) continue;
    net::Unpacker in(answer);
    return {.info = PartInfo::parse(in),
            .machine = machine,
            .file = machine == directory_.machine ? open_slot(in.take<int>()) : Descriptor()};
  }
  fail(Status::kFile, "the launcher no longer holds rank ", name.rank, "'s part of this snapshot");
}

void SnapshotClient::read(const OpenPart& part, uint64_t offset, std::span<std::byte> into) {
  if (part.file) {
    read_at(part.file, kSlotHeaderBytes + offset, into);
    PartName current;
    read_at(part.file, 0, net::bytes_of(current));
    if (current != part.info.name) fail(Status::kFile, "later snapshots have replaced this one");
    return;
  }
  for (uint64_t done = 0; done < into.size(); done += kMaxTransferBytes) {
    const uint64_t length = std::min(kMaxTransferBytes, into.size() - done);
    const std::string bytes =
        call(part.machine, net::Frame::of(kRead, part.info.name, offset + done, length));
    if (bytes.size() != length) fail(Status::kFile, "the snapshot is cut short");
    std::memcpy(into.data() + done, bytes.data(), length);
  }
}

// A call that gives up closes the connections, or its answer would be taken for the next one's.
std::string SnapshotClient::call(int machine, net::Frame request) {
  const auto receive = [this](int from, net::Frame frame) {
    const std::lock_guard lock(mutex_);
    if (from == asked_ && !answer_) answer_ = std::move(frame);
    answered_.notify_one();
  };
  if (!service_) {
    const auto on_lost = [receive](int from, const std::string& reason) {
      receive(from, net::Frame::of(kRefusal, Status::kPeer,
                                   cat("the launcher of machine ", from, " ", reason)));
    };
    service_.emplace(directory_.token, random_client_rank(), std::nullopt);
    service_->start({.addresses = directory_.addresses,
                     .max_body = kMaxAnswerBytes,
                     .timeout = timeout_,
                     .on_frame = receive,
                     .on_lost = on_lost});
  }
  std::unique_lock lock(mutex_);
  asked_ = machine;
  answer_.reset();
  lock.unlock();
  const auto is_answered_within = [this](double seconds) {
    std::unique_lock waiting(mutex_);
    return answered_.wait_for(waiting, Seconds(seconds), [this] { return answer_.has_value(); });
  };
  try {
    service_->send(machine, std::move(request));
    if (!wait_in_slices(Deadline(timeout_), is_answered_within, check_)) {
      fail(Status::kTimeout, "the launcher of machine ", machine, " has not answered for ",
           timeout_, " s");
    }
  } catch (const std::exception&) {
    service_.reset();
    throw;
  }
  lock.lock();
  asked_ = -1;
  net::Frame answer = std::move(answer_.value());
  if (answer.type == kAnswer) return std::move(answer.body);
  net::Unpacker in(answer.body);
  const Status status = in.status();
  fail(status, in.text());
}

}  // namespace shardwise::launch
