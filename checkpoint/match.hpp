// The name matcher: finds where each of an archive's parameters goes in some engines, and what does
// not fit. Of parameters that are tied to one another, only the *owner* has values.
#pragma once

#include "checkpoint/serializer.hpp"

namespace shardwise::checkpoint {

// An owner in an engine, and the owner in the archive whose weights it gets.
struct ParamMatch {
  size_t param;
  const StoredParam* stored;
  // Whether it gets the optimizer state too.
  bool has_state;
};

// How the engines' names relate to the archive's.
struct Naming {
  // These count as being on neither side.
  std::set<std::string> skipped = {};
  // The archive's name for each of the engines' that differs.
  std::map<std::string, std::string> renamed = {};

  // Whether a parameter of the engines is left alone.
  bool skips(const std::string& name) const {
    return skipped.contains(name) && !renamed.contains(name);
  }
};

// All that one engine gets from the archive.
struct EngineMatch {
  EngineState engine;
  std::vector<ParamMatch> params = {};
  // Its frozen owners that the archive has only a checksum of.
  std::vector<size_t> frozen = {};
  // The settings for those of the engine's groups that get any.
  std::map<size_t, Optimizer> groups = {};
  std::optional<Scaler::Progress> scaler = {};
};

class Match {
 public:
  // A name is extra only if no engine has it.
  Match(Archive& archive, const std::vector<EngineState>& engines, bool weights_only,
        const Naming& naming);

  const std::vector<EngineMatch>& engines() const { return engines_; }
  // Notes that the engines' frozen parameters do not have the archive's checksum.
  void note_other_frozen();
  // Returns a line for each kind of difference, with at most `limit` names. Empty if all fits.
  std::string differences(size_t limit) const;

 private:
  std::vector<const StoredParam*> find_sources(Archive& archive, const Config& config,
                                               const Naming& naming);
  void match_param(EngineMatch& match, size_t index, const StoredParam* stored, bool weights_only);
  void match_groups(EngineMatch& match, const Manifest& manifest);

  std::vector<EngineMatch> engines_;
  // The names in the archive that some engine has.
  std::set<const StoredParam*> claimed_;
  // For each kind of difference, what differs.
  std::map<std::string, std::vector<std::string>> mismatches_;
};

}  // namespace shardwise::checkpoint
