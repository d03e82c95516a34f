#include "checkpoint/resume.hpp"

#include <unistd.h>

#include "checkpoint/archive.hpp"
#include "checkpoint/latest.hpp"

namespace shardwise::checkpoint {
namespace {

// Rank 0's list of the states to try.
class Search {
 public:
  Search(const Path& folder, double timeout) {
    if (const auto stores = connect_to_stores(timeout)) add_snapshots(folder, *stores);
    const Candidates found(folder);
    for (const Candidate& each : found.readable) states_.emplace(each.time, each.folder);
    for (const auto& [path, why] : found.damaged) pass_over(why.what());
    check_is_writable(folder);
  }

  // Returns the latest state that has not been tried, or an empty path.
  Path next() { return states_.empty() ? Path() : states_.extract(states_.begin()).mapped(); }

  void pass_over(std::string_view why) {
    warn(cat("passed over a damaged state: ", why));
    has_lost_state_ = true;
  }
  bool has_lost_state() const { return has_lost_state_; }
  const std::string& warnings() const { return warnings_; }

 private:
  void warn(const std::string& line) { warnings_ += cat(warnings_.empty() ? "" : "\n", line); }

  // A snapshot that lacks parts is no surprise beside a whole one: the ranks were stopped while
  // they took it, or copied it. Without a whole one, it shows a loss only if the job has ever had
  // one that was safe from the loss of a machine.
  void add_snapshots(const Path& folder, launch::SnapshotClient& stores) {
    std::vector<HeldSnapshot> held = list_snapshots(stores);
    const auto is_for = [](const Path& wanted) {
      return [series = series_of(wanted)](auto& each) { return series_of(each.folder) == series; };
    };
    note_other_folders(folder, held);
    // A program may have taken snapshots before it has named a folder.
    const auto is_ours = is_for(std::ranges::any_of(held, is_for(folder)) ? folder : Path());
    std::erase_if(held, std::not_fn(is_ours));
    for (const HeldSnapshot& each : held) {
      if (each.is_whole()) states_.emplace(each.time, each.path());
    }
    if (held.empty() || !states_.empty()) return;
    const auto& holders = held[0].holders;
    warn(
        cat("passed over the snapshots, none of which is whole: the latest lacks the part of rank ",
            std::ranges::find(holders, HeldSnapshot::kNowhere) - holders.begin()));
    has_lost_state_ = std::ranges::any_of(held, &HeldSnapshot::follows_backed_up);
  }

  // A folder whose name has the time in it is another one after each restart.
  void note_other_folders(const Path& folder, const std::vector<HeldSnapshot>& held) {
    static std::mutex mutex;
    static std::set<uint64_t> asked_for = {series_of({})};
    const std::lock_guard lock(mutex);
    asked_for.insert(series_of(folder));
    const auto series = [](const HeldSnapshot& each) { return series_of(each.folder); };
    if (std::ranges::count(held, series_of(folder), series) > 0) return;
    // A Trainer keeps its reference model's snapshots in subfolders, which it may never ask for.
    const auto other = std::ranges::find_if(held, [&](const HeldSnapshot& each) {
      return !asked_for.contains(series(each)) &&
             !asked_for.contains(series_of(each.folder / ".."));
    });
    if (other == held.end()) return;
    warn(cat("there is no snapshot for ", folder.native(), ", but there is one for ",
             other->folder.native(), ". A job must name the same folder after each restart."));
  }

  // The job would otherwise learn of it only as it ends.
  void check_is_writable(const Path& folder) {
    Path nearest = folder;
    while (!is_present(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
    if (is_folder(nearest) && access(nearest.c_str(), W_OK) == 0) return;
    warn(cat(folder.native(), " cannot be written to, so no snapshot will outlast the launcher"));
  }

  // The latest first. Of a snapshot and the checkpoint that it was written to, the snapshot.
  std::multimap<int64_t, Path, std::greater<>> states_;
  std::string warnings_;
  bool has_lost_state_ = false;
};

// A snapshot has checksums only of its headers, which opening a file checks.
void verify_share(const Path& path, const Communicator& all) {
  Archive archive(path);
  for (size_t index = all.rank(); index < archive.file_count(); index += all.size()) {
    archive.file(index);
    if (SnapshotPath::has_scheme(path)) continue;
    archive.verify_file(index, [](size_t /*bytes*/) { fail_if_interrupted("while it read"); });
  }
}

}  // namespace

Resumable find_resumable(Communicator& all, const char* call,
                         const std::function<Path()>& get_folder) {
  launch::tell_supervisor(launch::Report::kHasResumed);
  launch::tell_supervisor_to_watch();
  Path folder;
  std::optional<Search> search;
  all.all_or_none(call, [&] {
    folder = std::filesystem::absolute(get_folder());
    if (all.rank() == 0) search.emplace(folder, all.timeout());
  });
  Resumable found;
  while (!found.path) {
    const Path path = all.text_from(0, search ? search->next() : Path(), call);
    if (path.empty()) break;
    try {
      all.all_or_none(call, [&] { verify_share(path, all); });
      found.path = path;
    } catch (const Error& why) {
      if (why.status() != Status::kFile) throw;
      if (search) search->pass_over(why.what());
    }
  }
  all.all_or_none(call, [&] {
    if (!search) return;
    found.warnings = search->warnings();
    require_file(found.path || !search->has_lost_state(), folder.native(),
                 ": there is nothing whole to resume from. To start anew, move the folder away and "
                 "start the job again.\n",
                 found.warnings);
  });
  return found;
}

}  // namespace shardwise::checkpoint
