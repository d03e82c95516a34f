// Loads an archive into one or more engines, whatever the ranks and the layout that saved it.
#pragma once

#include "checkpoint/match.hpp"

namespace shardwise::checkpoint {

// What to load, and how. See sw_load_options.
struct LoadRequest {
  std::unique_ptr<Archive> archive;
  std::vector<StateCalls*> other_engines = {};
  bool strict = true;
  bool weights_only = false;
  bool verify_first = true;
  bool dry_run = false;
  Naming naming = {};
  // The error for ranks that have different archives or options.
  const char* if_ranks_differ =
      "the ranks have different checkpoints or options, so nothing is loaded: all must share the "
      "path";
};

struct LoadResult {
  // What did not fit, a line for each kind of difference.
  std::string differences;
  // When the checkpoint was saved, as Manifest::time.
  int64_t time;
  // Manifest::rotation, if the engines now go on with the training that saved it.
  std::vector<uint64_t> rotation;
};

// Loads an archive into `engine` and the request's other engines. Collective. An error on any rank,
// also of `make_request`, is an error on all. `call` names the caller in errors.
//
// No data passes between the ranks. A manifest gives each parameter as a run of pieces in the saved
// files, and a rank's shard is one range of that parameter. So each rank reads the parts of the
// pieces that overlap its range, and that is all there is to resharding. It reads its own share of
// the state, rounded up to whole checksummed chunks.
//
// The ranks go through these steps together, and nothing changes before the last:
//
//  1. Match names, and check that every needed piece is in its file.
//  2. Compare fingerprints, to be sure that all are loading the same thing. If the archive has
//     left out frozen weights, compare their checksum with that of the engines' own.
//  3. With `verify_first`, read the data once only to check it.
//  4. Mark the parameters as damaged, read the data into the shards, and clear the marks. An
//     engine whose load fails in between refuses to step or save.
LoadResult load(StateCalls& engine, const char* call,
                const std::function<LoadRequest()>& make_request, Stream stream);

}  // namespace shardwise::checkpoint
