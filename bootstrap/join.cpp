// Decides how the ranks of a job find each other, and forms the job.
#include "bootstrap/join.hpp"

#include <link.h>

#include "bootstrap/launch_env.hpp"
#include "bootstrap/ucx.hpp"
#include "comm/gpu_transport.hpp"
#include "comm/multinode/topology.hpp"
#include "comm/shm/group.hpp"
#include "core/environment.hpp"

namespace shardwise::bootstrap {
namespace {

// The two families of MPI differ in ABI. The module must be of the program's family, if that has
// one loaded, and else of the launcher's.
const char* choose_mpi_module(const LaunchEnv& launcher) {
  const char* loaded = nullptr;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* result) {
        const std::string_view path = library->dlpi_name;
        const std::string_view name = path.substr(path.rfind('/') + 1);
        if (!name.starts_with("libmpi.so") && !name.starts_with("libmpich.so")) return 0;
        *static_cast<const char**>(result) = name.starts_with("libmpi.so.4") ? "openmpi" : "mpich";
        return 1;
      },
      &loaded);
  if (loaded != nullptr) return loaded;
  const bool speaks_pmi = launcher.kind() != LaunchEnv::Kind::kOpenMpi && env_text("PMI_SIZE");
  return speaks_pmi ? "mpich" : "openmpi";
}

// One call of `join`. What the caller's request leaves open is filled in from the launcher.
class Joiner {
 public:
  explicit Joiner(JoinRequest request) : request_(std::move(request)) {
    member_.timeout = choose_timeout(request_.timeout);
    member_.job = request_.job.value_or("");
    member_.check_joining = [] { fail_if_interrupted("while the job formed"); };
  }

  Membership run() {
    require(count_methods() <= 1, "only one of master, mpi_comm, store and transport may be given");
    if (request_.mpi_comm) {
      connect_mpi();
    } else {
      std::tie(member_.rank, member_.size) = find_rank_and_size();
    }
    require(member_.size <= kMaxRanks, member_.size, " ranks are past the limit of ", kMaxRanks);
    if (member_.size > 1 && count_methods() == 0) take_method_from_launcher();
    if (member_.size > 1 && count_methods() > 0) {
      form_job(*open_rendezvous());
    } else {
      if (member_.size > 1 && !request_.job) member_.job = launcher_.job();
      request_.open_device(member_.rank, member_.size);
    }
    return member_;
  }

 private:
  // Counts the methods of rendezvous that the request has.
  int count_methods() const {
    return !!request_.master + !!request_.mpi_comm + !!request_.store + !!request_.wire;
  }
  bool has_own_ranks() const { return request_.rank != -1 || request_.size != -1; }

  std::pair<int, int> find_rank_and_size() const {
    if (!has_own_ranks()) return launcher_.rank_and_size();
    require(request_.rank >= 0 && request_.rank < request_.size, "rank ", request_.rank, " of ",
            request_.size, " is not valid: give a rank from 0 to size - 1, or -1 for both");
    return {request_.rank, request_.size};
  }

  void connect_mpi() {
    SW_MODULE_FUNCTION(choose_mpi_module(launcher_), shardwise_connect_mpi)
    ({.comm = request_.mpi_comm, .timeout = member_.timeout, .before_finalize = ExitHook::run_all},
     mpi_);
    if (!request_.mpi_comm || has_own_ranks()) {
      const auto [rank, size] = find_rank_and_size();
      require(rank == mpi_.rank && size == mpi_.size, "this is rank ", rank, " of ", size,
              ", but to MPI it is rank ", mpi_.rank, " of ", mpi_.size);
    }
    member_.rank = mpi_.rank;
    member_.size = mpi_.size;
    request_.wire = mpi_.wire;
    request_.wire_is_for_all = wants_mpi_;
  }

  // Gives the request a method of rendezvous, unless shared memory is known to reach all ranks.
  void take_method_from_launcher() {
    if (wants_mpi_) {
      require(launcher_.is_mpirun() || env_text("PMIX_RANK") || env_text("PMI_RANK"),
              "SHARDWISE_TRANSPORT is \"mpi\", but the job was not started by mpirun or by ",
              "`srun --mpi`");
      return connect_mpi();
    }
    const bool is_on_one_machine =
        (has_own_ranks() && request_.job) || !launcher_.may_span_machines(member_.size);
    if (is_on_one_machine && !wants_ucx_) return;
    request_.master = launcher_.master();
    if (launcher_.is_mpirun() && (on_host_ || !request_.master)) return connect_mpi();
    require(request_.master.has_value(),
            is_on_one_machine ? "SHARDWISE_TRANSPORT is \"ucx\"" : "the job spans machines",
            ", but MASTER_PORT is not set");
    launcher_.check_master();
    member_.job += launcher_.run_name();
    if (!launcher_.has_store()) return;
    request_.store = connect_to_torchrun(*request_.master, member_.timeout);
  }

  std::unique_ptr<Rendezvous> open_rendezvous() {
    require(!wants_mpi_ || mpi_.wire, "SHARDWISE_TRANSPORT is \"mpi\", but the options say how ",
            "the ranks meet, and that is not by mpi_comm");
    if (request_.wire) return wire_rendezvous(member_, request_.wire);
    if (request_.store) return store_rendezvous(member_, std::move(request_.store));
    return master_rendezvous(member_, *request_.master);
  }

  // Forms the job in a few rounds. In the first, the ranks learn each other's machines, and take
  // rank 0's random token as the job's name and key. If the machines differ, two rounds find each
  // one's address; no socket is opened to the network before that is known. Then come UCX's
  // addresses, if it may be used. In the last round, each rank says where it listens.
  void form_job(Rendezvous& rendezvous) {
    struct Introduction {
      uint64_t machine;
      net::Token token;
      bool wants_ucx;
    };
    const auto all = rendezvous.share(Introduction{
        .machine = net::this_machine(), .token = net::Token::random(), .wants_ucx = wants_ucx_});
    member_.job = cat(all[0].token.id());
    std::vector<uint64_t> ids(all.size());
    std::ranges::transform(all, ids.begin(), &Introduction::machine);
    const bool has_callers_wire = request_.wire && !mpi_.wire;
    const bool requires_ucx =
        !has_callers_wire && std::ranges::any_of(all, &Introduction::wants_ucx);
    const bool needs_ip = net::needs_ip(ids);

    std::function<net::Address()> choose_address = [] { return net::Address(); };
    if (needs_ip) {
      choose_address =
          rendezvous.compare_routes(request_.master ? request_.master : launcher_.master_hint());
    }
    multinode::Topology topology{.machines = Machines(ids), .wire_rank = member_.rank};
    Machines& machines = topology.machines;
    attempt([&] {
      request_.open_device(machines.local_rank(member_.rank),
                           static_cast<int>(machines.local_peers(member_.rank).size()));
      // Across machines MPI and UCX have shared memory beside them. Asked for on one machine, they
      // are alone.
      const bool replaces_shm =
          has_callers_wire ? request_.wire_is_for_all
                           : (request_.wire_is_for_all || requires_ucx) && machines.count() == 1;
      if (on_host_ && replaces_shm) machines = Machines::one_rank_each(member_.size);
      if (machines.count() == 1) return;
      topology.host = choose_address();
      // A GPU's host transport carries little, so its threads stay out of all wires but our own.
      if (on_host_ && !requires_ucx) topology.wire = wire_between_machines();
    });
    if (requires_ucx || (on_host_ && needs_ip && !request_.wire)) {
      topology.wire = connect_ucx(rendezvous, member_, topology, requires_ucx, failure_);
    }

    multinode::Contact contact;
    attempt([&] {
      if (machines.count() == 1) return;
      contact = topology.listen(net::Token::of_job(net::pack(all[0].token)), member_.rank);
    });
    topology.contacts = rendezvous.share(contact, failure_);
    if (machines.count() == 1) return;
    member_.topology = std::make_shared<multinode::Topology>(std::move(topology));
  }

  // Runs a step that only this rank takes, unless one has failed already. The next round passes its
  // error on, so that all ranks throw it.
  void attempt(const std::function<void()>& step) {
    try {
      if (failure_.status == Status{}) step();
    } catch (const Error& error) {
      failure_ = FailureNote::of(error.status(), cat("on rank ", member_.rank, ", ", error.what()));
    }
  }

  // Readies and returns the wire that the ranks have met over, or null if there is none to use.
  std::shared_ptr<Wire> wire_between_machines() const {
    if (transport_ == "shm") {
      fail(Status::kUnavailable, "SHARDWISE_TRANSPORT is \"shm\", but the job spans machines");
    }
    if (mpi_.wire && transport_ == "tcp") return nullptr;
    if (mpi_.wire && !mpi_.allows_threads) {
      fail(Status::kUnavailable, "Shardwise communicates from threads of its own, so MPI must be ",
           "initialized by MPI_Init_thread with MPI_THREAD_MULTIPLE or MPI_THREAD_SERIALIZED");
    }
    if (mpi_.wire) shm::while_asleep = mpi_.make_progress;
    return request_.wire;
  }

  JoinRequest request_;
  LaunchEnv launcher_;
  bool on_host_ = request_.device == DeviceKind::kHost;
  std::string transport_ = asked_transport();
  bool wants_mpi_ = on_host_ && transport_ == "mpi";
  bool wants_ucx_ = on_host_ && transport_ == "ucx";
  Membership member_;
  MpiWorld mpi_;
  FailureNote failure_;
};

}  // namespace

Membership join(JoinRequest request) { return Joiner(std::move(request)).run(); }

double choose_timeout(double given) {
  require(given >= 0, "timeout must be at least 0, but is ", given);
  return given > 0 ? given : env_seconds("SHARDWISE_TIMEOUT").value_or(timeouts::kDefault);
}

}  // namespace shardwise::bootstrap
