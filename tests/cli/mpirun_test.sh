#!/usr/bin/env bash
# mpirun_test.sh BIN_DIR FAMILY, under tests/on-machines with any number of machines
source "$(dirname "$0")/checks.sh"
bin=$1
family=$2
mpirun=("$(dirname "$0")/../under-mpirun" "$family")
program=$bin/${family}_program
trained=$("$bin/shardwise" run -n 4 -- "$bin/minimal" | sort -u)
export SHARDWISE_LOG=info

# Open MPI's mpirun may deadlock as it ends a job in which a rank is finalizing. So it is killed if
# it outlives all its children by ten seconds.
unless_stuck() {
  "$@" &
  local launcher=$! alone=0
  while kill -0 $launcher 2>/dev/null; do
    grep -qsE "\) [^Z] $launcher " /proc/[0-9]*/stat && alone=0
    [ $((++alone)) -lt 100 ] || kill -KILL $launcher
    sleep 0.1
  done
  wait $launcher
}
export -f unless_stuck

if [ "$TEST_MACHINES" = 0 ]; then
  expect "needs no MPI on one machine" 0 "$trained" "${mpirun[@]}" 4 "$bin/minimal"
  grep -q 'rank 3 of 4 .* over shm' <<<"$output" || fail "uses shared memory"
  expect "then takes an MPI without threads" 0 'sum to 4' "${mpirun[@]}" 4 "$program" single
  expect "refuses to be split by a launcher around it" '[1-9]*' 'unset RANK and WORLD_SIZE' \
    "$bin/shardwise" run -n 1 -- "${mpirun[@]}" 2 "$bin/minimal"
  # srun's tasks get its environment, but are children of a daemon, for which a shell stands in.
  cp /bin/sh "$work/slurmstepd"
  expect "refuses the same of srun" '[1-9]*' 'unset RANK and WORLD_SIZE' "$work/slurmstepd" -c \
    'SHARDWISE_RUN_ID=1 RANK=0 WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=2 "$0"; exit $?' "$bin/minimal"
  expect "starts a job in each of its ranks" 0 'w = 0.00' \
    "${mpirun[@]}" 2 "$bin/shardwise" run -n 1 -- "$bin/minimal"
  jobs=()
  for job in 1 2 3; do
    mkdir "$work/$job"  # Open MPI's launchers race for a folder that they share.
    TMPDIR=$work/$job "${mpirun[@]}" 2 "$bin/minimal" &>"$work/job$job" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || fail "keeps simultaneous jobs apart"; done
  export SHARDWISE_TRANSPORT=mpi
  beside=1
else
  beside=2
fi

expect "starts and ends MPI by itself" 0 "$trained" "${mpirun[@]}" 4 "$bin/minimal"
grep -q "rank 3 of 4 .* over mpi, with $beside on its machine" <<<"$output" || fail "uses MPI"
expect "leaves MPI to a program that owns it" 0 'sum to 4' "${mpirun[@]}" 4 "$program" owns
expect "says that it needs threads" '[1-9]*' 'MPI_Init_thread' "${mpirun[@]}" 4 "$program" single
expect "names a rank that exits" '[1-9]*' 'error: rank 1 destroyed' \
  bash -c 'unless_stuck "$@"' - "${mpirun[@]}" 4 "$program" returns
expect "drops what was sent to a rank that left" 0 'sums to 1' "${mpirun[@]}" 3 "$program" goes-on
expect "does not wait for a stalled rank at exit" '*' 'error: rank 1 did not arrive' \
  "${mpirun[@]}" 4 "$program" stalls
expect "ends when a rank dies" '[1-9]*' 'signal 9|EXIT CODE: 9|rank 1 died' "${mpirun[@]}" 4 "$program" dies
# Open MPI's --enable-recovery does the same, but its mpirun then often fails to end.
[ "$family" != mpich ] || expect "names that rank if mpirun lets it" '*' 'error: rank 1 died' \
  "${mpirun[@]}" 4 -disable-auto-cleanup sh -c 'trap "" USR1; "$0" dies; exit 0' "$program"
finish
