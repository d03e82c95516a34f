// Reads the variables of torchrun, `shardwise run`, Open MPI, MPICH and Slurm.
#include "bootstrap/launch_env.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "bootstrap/ancestors.hpp"
#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/hash.hpp"

namespace shardwise::bootstrap {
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

const Names& names_of(LaunchEnv::Kind kind) { return kNames.at(static_cast<size_t>(kind)); }

std::string text(const char* name) { return env_text(name).value_or(""); }

// MPICH gives a job no name, but all its ranks on a machine have a socket to the same process.
pid_t mpich_proxy() {
  ucred peer{};
  socklen_t size = sizeof peer;
  const int fd = env_integer("PMI_FD", 0, INT_MAX).value_or(-1);
  return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid > 0 ? peer.pid
                                                                                    : getppid();
}

// Process ids are unique only within their namespace.
uint64_t pid_namespace() {
  struct stat status {};
  stat("/proc/self/ns/pid", &status);
  return status.st_ino;
}

// Variables that show a launcher, or a mode of one, whose rank and size the library cannot read.
constexpr std::array kForeignVariables = {"PMIX_RANK",      "PMI_RANK",           "PMI_PORT",
                                          "PMI_ID",         "PALS_RANKID",        "ALPS_APP_PE",
                                          "FLUX_TASK_RANK", "MV2_COMM_WORLD_RANK"};

// Returns the cluster's launcher that has started this process, ignoring RANK and WORLD_SIZE.
LaunchEnv::Kind cluster_launcher() {
  using Kind = LaunchEnv::Kind;
  if (env_text("OMPI_COMM_WORLD_SIZE")) return Kind::kOpenMpi;
  // srun may set PMI's names too.
  if (env_text("PMI_SIZE") && (env_text("MPI_LOCALNRANKS") || !env_text("SLURM_STEP_ID"))) {
    return Kind::kMpich;
  }
  const bool is_inside_foreign = env_text("PMI_ID").has_value() && env_text("MPI_LOCALNRANKS");
  return env_text("SLURM_STEP_NUM_TASKS") && !is_inside_foreign ? Kind::kSlurm : Kind::kVariables;
}

std::optional<std::string> master_host() {
  const auto host = env_text("MASTER_ADDR");
  return host ? std::optional(net::HostPort::bare_host(*host)) : std::nullopt;
}

// Derives a port from Slurm's job and step, so that steps that run at once get different ones. It
// is below the ports that the kernel hands out.
int slurm_port() {
  const int64_t job = env_integer("SLURM_JOB_ID", 0, INT_MAX).value_or(0);
  const int step = env_integer("SLURM_STEP_ID", 0, INT_MAX).value_or(0);
  return static_cast<int>(15000 + (job * 101 + step) % 14000);
}

}  // namespace

// RANK and WORLD_SIZE count only together. Job scripts often export one for programs that need it.
LaunchEnv::LaunchEnv()
    : kind_(env_text("RANK") && env_text("WORLD_SIZE") ? Kind::kVariables : cluster_launcher()) {}

std::pair<int, int> LaunchEnv::rank_and_size() const {
  const Names& names = names_of(kind_);
  const auto size = env_integer(names.size, 1, INT_MAX);
  const auto rank = env_integer(names.rank, 0, size.value_or(INT_MAX) - 1);
  require(size.has_value() == rank.has_value(), size ? names.size : names.rank, " is set, but ",
          size ? names.rank : names.size, " is not");
  check_nesting(size.value_or(1));
  return {rank.value_or(0), size.value_or(1)};
}

// Throws if the variables show that more processes were started than `size`. They would otherwise
// train apart, unnoticed.
void LaunchEnv::check_nesting(int size) const {
  if (kind_ != Kind::kVariables) {
    const int exported = env_integer("WORLD_SIZE", 1, INT_MAX).value_or(size);
    require(exported <= size, "WORLD_SIZE is ", exported, ", but ", names_of(kind_).size, " is ",
            size, ". Start that many ranks, or set RANK too, or unset WORLD_SIZE.");
    return;
  }
  // torchrun and `shardwise run` start ranks of their own, whatever has started them. But
  // those ranks may have started a cluster's launcher in turn.
  const Kind cluster = cluster_launcher();
  for (const char* run_id : {"TORCHELASTIC_RUN_ID", "SHARDWISE_RUN_ID"}) {
    if (!env_text(run_id)) continue;
    if (cluster == Kind::kVariables || !is_set_inside(names_of(cluster).size, run_id)) return;
  }
  if (cluster != Kind::kVariables) {
    const char* name = names_of(cluster).size;
    const int started = env_integer(name, 1, INT_MAX).value_or(1);
    require(started <= size, "WORLD_SIZE is ", size, ", but ", name, " is ", started,
            ". For one job of all those processes, unset RANK and WORLD_SIZE. For separate jobs, "
            "unset ",
            name, ".");
    return;
  }
  for (const char* name : kForeignVariables) {
    require(size > 1 || !env_text(name), name,
            " is set by a launcher that Shardwise does not know. Set RANK and WORLD_SIZE for each "
            "rank, or pass an MPI communicator in sw_comm_options. To run alone, unset it.");
  }
}

std::optional<int> LaunchEnv::local_rank() const {
  return env_integer(names_of(kind_).local_rank, 0, INT_MAX);
}

std::optional<int> LaunchEnv::local_size() const {
  if (kind_ != Kind::kSlurm) return env_integer(names_of(kind_).local_size, 1, INT_MAX);
  const int machines = env_integer("SLURM_STEP_NUM_NODES", 1, INT_MAX).value_or(1);
  return (rank_and_size().second - 1) / machines + 1;
}

bool LaunchEnv::may_span_machines(int size) const {
  if (const auto here = local_size()) return *here < size;
  const auto address = master_host();
  return is_mpirun() || (address && !net::names_loopback(*address));
}

std::string LaunchEnv::job() const {
  if (kind_ == Kind::kOpenMpi) {
    // Open MPI's namespace has only a process id, or 16 random bits. A server's URI has its port
    // too.
    std::string server;
    for (const char* name : {"OMPI_MCA_orte_precondition_transports", "OMPI_MCA_orte_hnp_uri",
                             "PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI2"}) {
      server += text(name);
    }
    return cat("mpirun ", text("PMIX_NAMESPACE"), " ", fingerprint(server));
  }
  if (kind_ == Kind::kMpich) return cat("mpirun ", mpich_proxy(), " in ", pid_namespace());
  if (kind_ == Kind::kSlurm) return cat("srun ", text("SLURM_JOB_ID"), ".", text("SLURM_STEP_ID"));
  const std::optional<net::HostPort> host_port = master();
  require(host_port.has_value(), "MASTER_PORT is not set, so the ranks cannot tell their job from ",
          "others. Start it with `shardwise run`, set the variable, or name the job in ",
          "sw_comm_options.");
  return host_port->describe();
}

std::string LaunchEnv::run_name() const {
  return kind_ == Kind::kSlurm ? job() : text("TORCHELASTIC_RUN_ID") + text("SHARDWISE_RUN_ID");
}

std::optional<net::HostPort> LaunchEnv::master() const {
  const auto host = master_host();
  const auto port = env_integer("MASTER_PORT", 1, 65535);
  if (kind_ == Kind::kSlurm) {
    return net::HostPort{host ? *host : first_slurm_host(text("SLURM_STEP_NODELIST")),
                         port.value_or(slurm_port())};
  }
  if (!port || (!host && is_mpirun())) return std::nullopt;
  return net::HostPort{host.value_or("127.0.0.1"), *port};
}

void LaunchEnv::check_master() const {
  if (kind_ != Kind::kSlurm || master_host()) return;
  constexpr const char* kRemedy = ". Export MASTER_ADDR with the address of rank 0's machine.";
  const std::string first = first_slurm_host(text("SLURM_STEP_NODELIST"));
  require(net::resolve({first, 1}).has_value(), "Slurm's node name \"", first,
          "\" is not a known host name", kRemedy);
  const auto node = env_integer("SLURM_NODEID", 0, INT_MAX);
  const auto local_ranks = env_text("SLURM_GTIDS");
  const bool has_rank_0 = rank_and_size().first == 0 ||
                          cat(",", local_ranks.value_or(""), ",").find(",0,") != std::string::npos;
  const bool is_misplaced = has_rank_0 ? node > 0 : node == 0 && local_ranks;
  require(!is_misplaced, "rank 0 is not on the step's first node, \"", first, "\"", kRemedy);
}

std::optional<net::HostPort> LaunchEnv::master_hint() const {
  const auto host = master_host();
  if (!host) return std::nullopt;
  return net::HostPort{*host, env_integer("MASTER_PORT", 1, 65535).value_or(1)};
}

bool LaunchEnv::has_store() const { return text("TORCHELASTIC_USE_AGENT_STORE") == "True"; }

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

}  // namespace shardwise::bootstrap
