#include "bootstrap/join.hpp"

#include <link.h>

#include "bootstrap/launch_env.hpp"
#include "comm/exit_hook.hpp"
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

class Joining {
 public:
  explicit Joining(JoinRequest request)
      : r_(std::move(request)),
        on_host_(r_.device == DeviceKind::kHost),
        asked_(asked_transport()),
        wants_mpi_(on_host_ && asked_ == "mpi") {
    m_.timeout = choose_timeout(r_.timeout);
    m_.job = r_.job.value_or("");
    m_.patrol = [] { fail_if_interrupted("while the job formed"); };
  }

  Membership run() {
    const int ways = r_.master.has_value() + r_.mpi_comm.has_value() + !!r_.store + !!r_.wire;
    require(ways <= 1, "only one of master, mpi_comm, store and transport may be given");
    r_.mpi_comm ? connect_mpi() : find_place();
    require(m_.size <= kMaxRanks, m_.size, " ranks are past the limit of ", kMaxRanks);
    if (m_.size == 1 || (ways == 0 && !follow_launcher())) {
      if (m_.size > 1 && !r_.job) m_.job = launcher_.job();
      r_.open_device(m_.rank, m_.size);
      return m_;
    }
    require(!wants_mpi_ || mpi_.wire, "SHARDWISE_TRANSPORT is \"mpi\", but the options say how ",
            "the ranks meet, and that is not by mpi_comm");
    form(r_.wire    ? *meet_on_wire(m_, r_.wire)
         : r_.store ? *meet_in_store(m_, std::move(r_.store))
                    : *meet_at_master(m_, *r_.master));
    return m_;
  }

 private:
  bool has_own_ranks() const { return r_.rank != -1 || r_.size != -1; }

  void find_place() {
    if (!has_own_ranks()) return static_cast<void>(std::tie(m_.rank, m_.size) = launcher_.place());
    require(r_.rank >= 0 && r_.rank < r_.size, "rank ", r_.rank, " of ", r_.size,
            " is not valid: give a rank from 0 to size - 1, or -1 for both");
    m_.rank = r_.rank;
    m_.size = r_.size;
  }

  void connect_mpi() {
    const MpiRequest request{r_.mpi_comm, m_.timeout, ExitHook::say};
    SW_MODULE_FUNCTION(choose_mpi_module(launcher_), shardwise_connect_mpi)(request, mpi_);
    if (!r_.mpi_comm || has_own_ranks()) {
      find_place();
      require(m_.rank == mpi_.rank && m_.size == mpi_.size, "this is rank ", m_.rank, " of ",
              m_.size, ", but to MPI it is rank ", mpi_.rank, " of ", mpi_.size);
    }
    m_.rank = mpi_.rank;
    m_.size = mpi_.size;
    r_.wire = mpi_.wire;
    r_.wire_is_for_all = wants_mpi_;
  }

  // Fills in how the ranks meet. Returns false if they need only shared memory.
  bool follow_launcher() {
    if (wants_mpi_) {
      require(launcher_.is_mpirun() || env_text("PMIX_RANK") || env_text("PMI_RANK"),
              "SHARDWISE_TRANSPORT is \"mpi\", but the job was not started by mpirun or by ",
              "`srun --mpi`");
      return connect_mpi(), true;
    }
    if ((has_own_ranks() && r_.job) || !launcher_.may_span_machines(m_.size)) return false;
    r_.master = launcher_.master();
    if (launcher_.is_mpirun() && (on_host_ || !r_.master)) return connect_mpi(), true;
    require(r_.master.has_value(), "the job spans machines, but MASTER_PORT is not set");
    launcher_.check_master();
    m_.job += launcher_.run_name();
    if (launcher_.has_store()) r_.store = connect_to_torchrun(*r_.master, m_.timeout);
    return true;
  }

  // No socket is opened to the network until the ranks are known to be on several machines.
  void form(Rendezvous& rendezvous) {
    struct Arrival {
      uint64_t machine;
      int pretended;
      net::Token token;
    };
    const std::vector<Arrival> arrivals =
        rendezvous.share(Arrival{net::this_machine(), pretended_machine, net::Token::random()});
    const std::string secret = net::pack(arrivals[0].token);
    m_.job = cat(arrivals[0].token.id());

    std::vector<std::pair<uint64_t, int>> places;
    bool is_spread = false;
    for (const Arrival& arrival : arrivals) {
      places.emplace_back(arrival.machine, arrival.pretended);
      is_spread |= arrival.machine != arrivals[0].machine;
    }
    multinode::Machines machines(places);
    std::function<net::Address()> own_address = [] { return net::Address(); };
    if (is_spread)
      own_address = rendezvous.compare_routes(r_.master ? r_.master : launcher_.hint());
    multinode::Listener door;
    FailureNote excuse;
    try {
      r_.open_device(machines.local_rank(m_.rank),
                     static_cast<int>(machines.beside(m_.rank).size()));
      // Across machines MPI has shared memory beside it. Asked for on one machine, it is alone.
      if (r_.wire_is_for_all && on_host_ && (!mpi_.wire || machines.count() == 1)) {
        machines = multinode::Machines::apart(m_.size);
      }
      if (machines.count() > 1) door = open_door(own_address());
    } catch (const Error& error) {
      excuse = FailureNote::of(error.status(), cat("on rank ", m_.rank, ", ", error.what()));
    }
    std::vector<multinode::Contact> contacts = rendezvous.share(door.contact, excuse);
    if (machines.count() == 1) return;
    m_.topology = std::make_shared<multinode::Topology>(multinode::Topology{
        std::move(machines), std::move(door), std::move(contacts), net::Token::of_job(secret)});
  }

  multinode::Listener open_door(const net::Address& host) const {
    if (on_host_) check_crossing();
    if (on_host_ && mpi_.wire) shm::while_asleep = mpi_.make_progress;
    // A GPU's host side carries little, so its threads stay out of MPI and out of the callbacks.
    return multinode::Listener::open(host, on_host_ ? r_.wire : nullptr, m_.rank);
  }

  void check_crossing() const {
    if (asked_ == "shm") {
      fail(Status::kUnavailable, "SHARDWISE_TRANSPORT is \"shm\", but the job spans machines");
    }
    if (mpi_.wire && !mpi_.allows_threads) {
      fail(Status::kUnavailable, "Shardwise communicates from threads of its own, so MPI must be ",
           "initialized by MPI_Init_thread with MPI_THREAD_MULTIPLE or MPI_THREAD_SERIALIZED");
    }
  }

  JoinRequest r_;
  LaunchEnv launcher_;
  bool on_host_;
  std::string asked_;
  bool wants_mpi_;
  Membership m_;
  MpiWorld mpi_;
};

}  // namespace

Membership join(JoinRequest request) { return Joining(std::move(request)).run(); }

double choose_timeout(double given) {
  require(given >= 0, "timeout must be at least 0, but is ", given);
  return given > 0 ? given : env_seconds("SHARDWISE_TIMEOUT").value_or(timeouts::kDefault);
}

}  // namespace shardwise::bootstrap
