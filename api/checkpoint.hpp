// What the C API's checkpoints and its snapshots share.
#pragma once

#include "api/bytes.hpp"
#include "api/handles.hpp"

// An open archive, which also owns all that the API has returned from it.
struct sw_checkpoint : shardwise::checkpoint::Archive {
  using Archive::Archive;

  std::vector<sw_param> params;
  std::map<std::pair<std::string, int>, std::vector<std::byte>> blobs;
  std::array<std::string, 2> descriptions;
};

namespace shardwise {

// Converts a path to which something may be saved.
checkpoint::Path to_folder(const char* path, const char* name);

// Returns an engine's saver, but not to a forked child, which would wait for a thread that it does
// not have.
checkpoint::Saver& saver_of(sw_engine* engine);

checkpoint::SaveRequest to_save_request(sw_engine& engine, checkpoint::Path folder,
                                        const sw_save_options* options);

// Loads `path`, and returns what it has left out. If `is_verified`, it reads the data only once.
std::string load_checkpoint(sw_engine* engine, const char* call, const char* path,
                            const sw_load_options* options, bool is_verified, Stream stream);

}  // namespace shardwise
