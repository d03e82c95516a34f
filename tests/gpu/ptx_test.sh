#!/usr/bin/env bash
# ptx_test.sh NVCC [OPTION...]
# What the simulator cannot see: the ordering of the flags between GPUs, and spilled registers.
# Each file is compiled by itself, since nvcc reports unused names only in its main file.
source "$(dirname "$0")/../cli/checks.sh"
nvcc=$1
cd "$(dirname "$0")/../.." || exit

for source in core/cuda/*.cu kernels/cuda/*.cu comm/nccl/*.cu comm/p2p/*.cu; do
  ptx=$work/$(basename "$source" .cu).ptx
  "$nvcc" "${@:2}" -std=c++20 -O3 -DNDEBUG --fmad=false -I. -arch=compute_80 --ptx "$source" \
    -o "$ptx" || fail "compiles $source"
  for architecture in 80 90 100; do
    output=$("$(dirname "$nvcc")/ptxas" -v -arch=sm_$architecture "$ptx" -o "$work/cubin" 2>&1)
    grep -q ' 0 bytes spill stores' <<<"$output" && ! grep -qE '[1-9][0-9]* bytes spill' <<<"$output" ||
      fail "$source has no spills on sm_$architecture"
  done
done

# Each kernel with a barrier has both, and the flags are its only 64-bit words of any scope.
output=$(awk '/\.entry/ { name = $NF; seen[name] = 0 }
  /st\.release\.sys\.[bu]64/ { releases[name]++ } /ld\.acquire\.sys\.[bu]64/ { acquires[name]++ }
  /(ld|st)\.(relaxed|volatile)[a-z.]*64|\.(gpu|cta)\./ { print "weaker:", $0 }
  END { for (name in seen) if (!releases[name] || !acquires[name]) print "lacks one:", name
        print length(seen), "kernels" }' "$work/kernels.ptx")
[[ $output =~ ^[1-9][0-9]*\ kernels$ ]] || fail "signals by release and waits by acquire, at system scope"
output=$(grep -lE 'memory_order|__threadfence|volatile' comm/p2p/* kernels/cuda/*)
[ "$output" = comm/p2p/barrier.cuh ] || fail "keeps all memory ordering in one file"
finish
