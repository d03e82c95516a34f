// Finds this machine's RDMA ports in sysfs, and lists the settings with the reason for each.
#include "comm/ucx/settings.hpp"

#include <ucp/api/ucp.h>

#include <filesystem>
#include <fstream>

#include "core/text.hpp"

namespace shardwise::ucx {
namespace {

namespace fs = std::filesystem;

// Returns the active ports of the RDMA devices in a folder of sysfs, each as ",mlx5_0:1".
std::string list_rdma_ports(const fs::path& folder) {
  std::string ports;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(folder, absent)) {
    for (const fs::path& port : fs::directory_iterator(device / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port / "state"), state);
      if (state != "4: ACTIVE") continue;
      ports += cat(",", device.filename().native(), ":", port.filename().native());
    }
  }
  return ports;
}

bool is_set_by_user(const std::string& name) { return std::getenv(cat("UCX_", name).c_str()); }

}  // namespace

Settings choose_settings(const UcxRequest& request) {
  const std::string rdma_ports = list_rdma_ports(
      request.is_named ? cat("/sys/class/net/", request.interface, "/device/infiniband")
                       : "/sys/class/infiniband");
  Settings settings;
  if (request.is_named) settings["NET_DEVICES"] = request.interface + rdma_ports;
  const auto set = [&](const std::string& name, const std::string& value) {
    if (!is_set_by_user(name)) settings[name] = value;
  };
  // From UCX 1.17 on, the name of a transport's setting has the transport's prefix.
  const auto set_for_tcp = [&](const std::string& name, const std::string& value) {
    constexpr bool kHasPrefix = UCP_API_VERSION >= UCP_VERSION(1, 17);
    if (!is_set_by_user("TCP_" + name)) settings[kHasPrefix ? "TCP_" + name : name] = value;
  };

  // By default UCX listens on every interface, and may choose one that leads nowhere.
  set("NET_DEVICES", request.interface + rdma_ports);
  set("TLS", rdma_ports.empty() ? "tcp" : "ib,tcp");
  // The control plane notices lost peers, at the deadline that the user has chosen.
  set("KEEPALIVE_INTERVAL", "inf");
  set_for_tcp("KEEPIDLE", "inf");
  // A blocking connect to a machine that is cut off would outlast the deadline.
  set_for_tcp("CONN_NB", "y");
  set_for_tcp("AF_PRIO", request.is_ipv6 ? "inet6" : "inet");
  // A system call then moves 64 KiB with its headers, and not 8. More would no longer stay cached.
  set_for_tcp("TX_SEG_SIZE", "66k");
  set_for_tcp("RX_SEG_SIZE", "66k");
  set_for_tcp("TX_BUFS_GROW", "4");
  set_for_tcp("RX_BUFS_GROW", "4");
  // Over TCP a rendezvous saves no copy, and costs a round trip.
  if (rdma_ports.empty()) {
    set("RNDV_THRESH", "inf");
    set("ZCOPY_THRESH", "8k");
  }
  return settings;
}

}  // namespace shardwise::ucx
