#include "comm/launch/launcher.hpp"

#include <unistd.h>

#include <climits>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/hash.hpp"

namespace shardwise::launch {
namespace {

struct Names {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// In the order of Kind. A launcher that runs inside another comes before it. Slurm's names are a
// step's, so that a batch script without srun is one rank.
constexpr std::array<Names, 4> kNames = {{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr},
}};

const Names& names_of(Launcher::Kind kind) { return kNames.at(static_cast<size_t>(kind)); }

std::string text(const char* name) { return env_text(name).value_or(""); }

// MPICH gives a job no name, but all its ranks on a machine have a socket to the same process.
pid_t mpich_proxy() {
  ucred peer{};
  socklen_t size = sizeof peer;
  const int fd = env_integer("PMI_FD", 0, INT_MAX).value_or(-1);
  return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid > 0 ? peer.pid
                                                                                    : getppid();
}

// Below the ports that the kernel hands out. Steps that run at once get different ones.
int slurm_port() {
  const int64_t job = env_integer("SLURM_JOB_ID", 0, INT_MAX).value_or(0);
  const int step = env_integer("SLURM_STEP_ID", 0, INT_MAX).value_or(0);
  return static_cast<int>(15000 + (job * 101 + step) % 14000);
}

}  // namespace

Launcher::Launcher() {
  if (env_text("RANK") || env_text("WORLD_SIZE")) return;
  if (env_text("OMPI_COMM_WORLD_SIZE")) {
    kind_ = Kind::kOpenMpi;
  } else if (env_text("PMI_SIZE") && (env_text("MPI_LOCALNRANKS") || !env_text("SLURM_STEP_ID"))) {
    kind_ = Kind::kMpich;  // srun may set PMI's names too.
  } else if (env_text("SLURM_STEP_NUM_TASKS")) {
    kind_ = Kind::kSlurm;
  }
}

std::pair<int, int> Launcher::place() const {
  const Names& names = names_of(kind_);
  const auto size = env_integer(names.size, 1, INT_MAX);
  const auto rank = env_integer(names.rank, 0, size.value_or(INT_MAX) - 1);
  if (!size && !rank) {
    // Going on as one rank would make each process of the job train alone, and nobody would know.
    require(!env_text("PMIX_RANK"), "PMIX_RANK is set by a launcher that Shardwise does not know. ",
            "Set RANK and WORLD_SIZE, or pass an MPI communicator in sw_comm_options.");
    return {0, 1};
  }
  require(size && rank, size ? names.size : names.rank, " is set, but ",
          size ? names.rank : names.size, " is not");
  return {*rank, *size};
}

std::optional<int> Launcher::local_rank() const {
  return env_integer(names_of(kind_).local_rank, 0, INT_MAX);
}

std::optional<int> Launcher::local_size() const {
  if (kind_ != Kind::kSlurm) return env_integer(names_of(kind_).local_size, 1, INT_MAX);
  const int machines = env_integer("SLURM_STEP_NUM_NODES", 1, INT_MAX).value_or(1);
  return (place().second - 1) / machines + 1;
}

bool Launcher::may_span_machines(int size) const {
  if (const auto here = local_size()) return *here < size;
  const auto address = env_text("MASTER_ADDR");
  return is_mpirun() || (address && !net::names_loopback(*address));
}

std::string Launcher::job() const {
  if (kind_ == Kind::kOpenMpi) {
    // A namespace alone has only 16 random bits.
    return cat(
        "mpirun ", text("PMIX_NAMESPACE"), " ",
        fingerprint(text("OMPI_MCA_orte_precondition_transports") + text("OMPI_MCA_orte_hnp_uri")));
  }
  if (kind_ == Kind::kMpich) return cat("mpirun ", mpich_proxy());
  if (kind_ == Kind::kSlurm) return cat("srun ", text("SLURM_JOB_ID"), ".", text("SLURM_STEP_ID"));
  const std::optional<net::Endpoint> endpoint = master();
  require(endpoint.has_value(), "MASTER_PORT is not set, so the ranks cannot tell their job from ",
          "others. Start it with `shardwise run`, set the variable, or name the job in ",
          "sw_comm_options.");
  return endpoint->describe();
}

std::string Launcher::run_name() const {
  return kind_ == Kind::kSlurm ? job() : text("TORCHELASTIC_RUN_ID");
}

std::optional<net::Endpoint> Launcher::master() const {
  const auto host = env_text("MASTER_ADDR");
  const auto port = env_integer("MASTER_PORT", 1, 65535);
  if (kind_ == Kind::kSlurm) {
    return net::Endpoint{host ? *host : first_slurm_host(text("SLURM_STEP_NODELIST")),
                         port.value_or(slurm_port())};
  }
  if (!port || (!host && is_mpirun())) return std::nullopt;
  return net::Endpoint{host.value_or("127.0.0.1"), *port};
}

bool Launcher::has_store() const { return text("TORCHELASTIC_USE_AGENT_STORE") == "True"; }

std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    const size_t close = list.find(']', i);
    require(close != std::string_view::npos, "SLURM_STEP_NODELIST is \"", list,
            "\", which lacks a ]");
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = close;
  }
  require(!host.empty(), "SLURM_STEP_NODELIST names no machine. Set MASTER_ADDR.");
  return host;
}

}  // namespace shardwise::launch
