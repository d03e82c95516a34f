#include "launch/membership.hpp"

#include <netinet/in.h>

#include "bootstrap/rendezvous.hpp"
#include "net/route.hpp"

namespace shardwise::launch {
namespace {

enum RejoinFrame : uint8_t { kInquiry = 1, kInvitation };

// Chooses a free port. `holder` does not listen at it, so that a rank still can, as PyTorch's store
// does.
int reserve_port(Descriptor& holder) {
  holder = Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int yes = 1;
  if (bind(holder.get(), generic, size) != 0 || getsockname(holder.get(), generic, &size) != 0 ||
      setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0) {
    fail_system("reserve a port");
  }
  return ntohs(address.sin_port);
}

// What all launchers of a job must have alike.
std::array<int, 3> shared_settings(const SpawnRequest& request) {
  return {request.machines, request.min_machines, request.max_restarts};
}

}  // namespace

void RejoinChannel::listen() { start(net::master_address(request_.master.value()), {}); }

void RejoinChannel::start(const std::optional<net::Address>& own,
                          std::vector<net::Address> others) {
  const auto token = net::Token::of_job(net::pack("rejoining", shared_settings(request_)));
  service_.emplace(token, request_.machine, own, net::Service::Port::kShared);
  service_->start({.addresses = std::move(others),
                   .max_body = sizeof(Invitation) + request_.machines * sizeof(Contact),
                   .timeout = timeouts::kLauncherSilenceShortest,
                   .follows_latest = true,
                   .on_frame = std::bind_front(&RejoinChannel::on_frame, this),
                   .on_lost = [](int /*machine*/, const std::string& /*reason*/) {}});
}

void RejoinChannel::offer(const net::Token& key, std::vector<Contact> contacts) {
  const std::lock_guard lock(mutex_);
  offered_ = {.key = key, .master = {}, .contacts = std::move(contacts)};
}

// The master may come back at another address, so its name is resolved each time.
void RejoinChannel::call() {
  if (request_.machine == 0 || !next_call_.passed()) return;
  const std::optional<net::Address> master = net::reachable_address(request_.master.value());
  next_call_ = Deadline(timeouts::kLauncherHeartbeat);
  if (!master) return;
  if (!service_) start(std::nullopt, {*master});
  const std::lock_guard lock(mutex_);
  if (std::exchange(master_, *master).describe() != master->describe()) {
    service_->redirect(0, *master);
  }
  service_->send(0, offered_frame());
}

std::optional<Invitation> RejoinChannel::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(received_, std::nullopt);
}

net::Frame RejoinChannel::offered_frame() const {
  if (!offered_) return net::Frame::of(kInquiry);
  const Invitation invitation{
      .key = offered_->key, .master = master_, .contacts = offered_->contacts};
  return {.type = kInvitation, .body = invitation.pack()};
}

void RejoinChannel::on_frame(int machine, const net::Frame& frame) {
  const std::lock_guard lock(mutex_);
  require(machine < request_.machines, "its machine is unknown");
  if (frame.type == kInvitation) {
    Invitation invitation = Invitation::unpack(frame.body, request_.machines);
    if (request_.machine != 0) invitation.master = master_;
    if (!offered_ || offered_->key == invitation.key) received_ = std::move(invitation);
  }
  // A machine's place is given away only while it is empty.
  const bool may_reply =
      offered_ && (frame.type == kInvitation || offered_->contacts[machine].is_heard == 0);
  if (request_.machine == 0 && may_reply) service_->send(machine, offered_frame());
}

JobMembership::JobMembership(const SpawnRequest& request,
                             const std::function<void()>& check_joining) {
  if (request.machines == 1) {
    contacts = {listen(request, 0)};
    return;
  }
  std::optional<Invitation> invitation;
  const auto check = [&] {
    check_joining();
    if (!channel || invitation) return;
    channel->call();
    invitation = channel->take();
    if (invitation) fail(Status::kOrder, "the job is running already");
  };
  for (const Deadline deadline(request.timeout); !invitation;) {
    try {
      found(request, check);
      return;
    } catch (const Error& error) {
      // Machine 0 leaves the rendezvous if it is invited, and then invites the others there.
      const bool tries_again = channel && error.status() == Status::kPeer && !deadline.passed();
      if (!invitation && !tries_again) throw;
    }
  }
  accept(request, std::move(*invitation));
}

net::Token JobMembership::token(std::string_view purpose) const {
  return net::Token::of_job(net::pack(key, purpose));
}

void JobMembership::found(const SpawnRequest& request, const std::function<void()>& check_joining) {
  const net::HostPort& master = request.master.value();
  channel.reset();
  const auto rendezvous = bootstrap::master_rendezvous({.rank = request.machine,
                                                        .size = request.machines,
                                                        .job = "the launchers",
                                                        .timeout = request.timeout,
                                                        .check_joining = check_joining},
                                                       master);
  if (request.max_restarts > 0) channel.emplace(request);
  if (channel && request.machine == 0) channel->listen();
  about("among the launchers, which count as one rank for each machine", [&] {
    const auto settings = rendezvous->share(shared_settings(request));
    require(std::ranges::count(settings, settings[0]) == request.machines,
            "they differ in --max-restarts or --min-machines");
    key = rendezvous->share(key)[0];
    if (net::needs_ip(rendezvous->share(net::this_machine()))) {
      host = rendezvous->compare_routes(master)();
    }
    contacts = rendezvous->share(listen(request, 0));
  });
  int64_t ranks = 0;
  for (int machine = 0; machine < request.machines; ++machine) {
    const int workers = std::clamp(contacts[machine].member.workers, 1, kMaxLocalRanks);
    contacts[machine].member = {.machine = machine, .workers = workers};
    ranks += workers;
  }
  require(ranks <= kMaxRanks, ranks, " ranks are past the limit of ", kMaxRanks);
}

void JobMembership::accept(const SpawnRequest& request, Invitation invitation) {
  is_founder = false;
  key = invitation.key;
  contacts = std::move(invitation.contacts);
  for (Contact& contact : contacts) contact.is_heard = 0;
  Contact& own = contacts[request.machine];
  if (!own.address.is_local()) {
    const net::Address own_view = request.machine == 0 ? net::Address() : invitation.master;
    host = net::outward_address(own_view, {&invitation.master, 1});
  }
  own = listen(request, own.member.incarnation + 1);
}

Contact JobMembership::listen(const SpawnRequest& request, int incarnation) {
  service.emplace(token("link"), request.machine, host);
  if (2 * request.min_machines <= request.machines) {
    presence.emplace(token("presence"), request.machine, host);
  }
  return {.member = {request.machine, incarnation, request.workers},
          .address = service->address(),
          .port = reserve_port(port_holder_),
          .is_heard = 1};
}

}  // namespace shardwise::launch
