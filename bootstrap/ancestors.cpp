#include "bootstrap/ancestors.hpp"

#include <fstream>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/host/parent.hpp"

namespace shardwise::bootstrap {
namespace {

// Whether a process was started with this process's value of a variable.
bool shares_variable(const std::string& process, const char* name) {
  const std::string wanted = cat(name, "=", env_text(name).value_or(""));
  std::ifstream entries(process + "/environ");
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry == wanted) return true;
  }
  return false;
}

// srun's tasks are children of Slurm's daemon, and not of srun.
bool is_slurms_daemon(const std::string& process) {
  std::string name;
  std::ifstream(process + "/comm") >> name;
  return name == "slurmstepd";
}

}  // namespace

bool is_set_inside(const char* inner, const char* outer) {
  std::string process = "/proc/self";
  while (shares_variable(process, outer)) {
    const std::string parent = cat("/proc/", parent_of(process));
    if (!shares_variable(process, inner) || is_slurms_daemon(parent)) return true;
    process = parent;
  }
  return false;
}

}  // namespace shardwise::bootstrap
