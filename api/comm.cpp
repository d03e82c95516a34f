// The C API of communicators (shardwise/comm.h).
#include "api/bytes.hpp"
#include "api/callbacks.hpp"
#include "api/handles.hpp"
#include "bootstrap/join.hpp"
#include "bootstrap/launch_env.hpp"
#include "comm/multinode/topology.hpp"
#include "net/route.hpp"

using namespace shardwise;

namespace {

bootstrap::JoinRequest to_request(const sw_comm_options& o, DeviceKind device) {
  bootstrap::JoinRequest request;
  request.device = device;
  request.rank = o.rank;
  request.size = o.size;
  request.timeout = o.timeout;
  if (o.job != nullptr) request.job = to_name(o.job, "job");
  if (o.master != nullptr) request.master = net::HostPort::parse(o.master);
  if (aligned(o.mpi_comm, "mpi_comm")) request.mpi_comm = *o.mpi_comm;
  request.store = to_store(o.store);
  request.wire = to_wire(o.transport);
  request.wire_is_for_all =
      o.transport != nullptr && checked(o.transport, "transport").within_machines != 0;
  return request;
}

}  // namespace

sw_status sw_job_place(int* rank, int* size) {
  return guarded([&] {
    std::tie(deref(rank, "rank"), deref(size, "size")) = bootstrap::LaunchEnv().rank_and_size();
  });
}

sw_status sw_comm_create(const sw_comm_options* options, sw_comm** comm) {
  return guarded([&] {
    sw_comm*& result = cleared(comm, "comm");
    const sw_comm_options o = with_defaults(options, SW_COMM_OPTIONS_INIT, "options");
    DeviceChoice choice = to_choice(o.device, o.device_index);
    bootstrap::JoinRequest request = to_request(o, choice.kind);
    std::shared_ptr<Kernels> kernels;
    request.open_device = [&](int local_rank, int local_size) {
      // A launcher knows of ranks on this machine that are outside the communicator.
      const bootstrap::LaunchEnv launcher;
      choice.local_rank = launcher.local_rank().value_or(local_rank);
      choice.local_size = launcher.local_size().value_or(local_size);
      kernels = open_kernels(choice);
    };
    Membership membership = bootstrap::join(std::move(request));
    if (o.lightweight != 0) membership.workload = Workload::kLight;
    launch::tell_supervisor_timeout(membership.timeout);
    result = new sw_comm(std::move(membership), std::move(kernels));
  });
}

void sw_comm_destroy(sw_comm* comm) {
  if (comm != nullptr && !comm->is_inherited()) delete comm;
}

sw_status sw_comm_abort(sw_comm* comm) {
  return guarded([&] { deref(comm, "comm").abort(); });
}

int sw_comm_rank(const sw_comm* comm) { return comm != nullptr ? comm->rank() : -1; }

int sw_comm_size(const sw_comm* comm) { return comm != nullptr ? comm->size() : -1; }

int sw_comm_device_index(const sw_comm* comm) {
  return comm != nullptr ? comm->device().index() : -1;
}

sw_status sw_comm_interface(const sw_comm* comm, sw_bytes** name) {
  return guarded([&] {
    sw_bytes*& result = cleared(name, "name");
    const multinode::Topology* topology = deref(comm, "comm").membership().topology.get();
    if (topology != nullptr) result = new sw_bytes{net::interface_of(topology->host)};
  });
}

sw_status sw_comm_split(sw_comm* comm, int color, int key, sw_comm** out) {
  return guarded([&] {
    sw_comm*& result = cleared(out, "out");
    Communicator& whole = deref(comm, "comm");
    result = whole.split<sw_comm>(color, key, whole.membership().workload).release();
  });
}

sw_status sw_comm_alloc(sw_comm* comm, size_t bytes, void** out) {
  return guarded([&] {
    void*& result = cleared(out, "out");
    result = deref(comm, "comm").allocate(bytes).data();
  });
}

sw_status sw_comm_free(sw_comm* comm, void* memory) {
  return guarded([&] {
    Communicator& group = deref(comm, "comm");
    if (memory != nullptr) group.free(memory);
  });
}

sw_status sw_comm_check(sw_comm* comm) {
  return guarded([&] { deref(comm, "comm").check(); });
}

sw_status sw_comm_wait(sw_comm* comm) {
  return guarded([&] {
    deref(comm, "comm").check_no_open_group();
    comm->wait();
  });
}
