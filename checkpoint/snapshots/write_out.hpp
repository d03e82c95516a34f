// Writes a job's snapshots to their folders, when the job ends without having finished.
#pragma once

namespace shardwise::checkpoint {

// The checkpoint, in the folder of a series, that its latest snapshot becomes.
constexpr const char* kWrittenSnapshot = "snapshot";

// Writes the latest whole snapshot of each series, unless a later one has been written. It is the
// main function of a job with one rank on each machine, each of which writes the parts that its
// machine holds.
void write_out_snapshots();

}  // namespace shardwise::checkpoint
