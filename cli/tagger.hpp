// The option --tag of `shardwise run`.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <thread>
#include <vector>

namespace shardwise::cli {

// Passes on the ranks' standard output and error in whole lines, each after its rank.
class Tagger {
 public:
  explicit Tagger(int ranks);
  // Passes on what is left.
  ~Tagger();

  // Redirects the calling rank's output into its pipes. `rank` is its number in the job.
  void capture(int local_rank, const std::string& rank) const;

 private:
  struct Pipe {
    Pipe();
    std::array<int, 2> ends{};
    // The text that starts each line. Each rank sends its own.
    std::string tag;
    std::string unfinished;
  };

  void relay();
  static void pass_on(Pipe& pipe, std::string_view bytes, int to);

  // Two for each rank: its standard output, and its standard error.
  std::vector<Pipe> pipes_;
  std::atomic<bool> have_ranks_ended_ = false;
  std::thread thread_;
};

}  // namespace shardwise::cli
