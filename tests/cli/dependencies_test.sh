#!/usr/bin/env bash
# dependencies_test.sh SOURCE_DIR
# What is missing is named, and what is optional does not stop a build.
source "$(dirname "$0")/checks.sh"
source=$1
configure=(cmake -S "$source" -B "$work/build")

expect "names all missing libraries at once" 1 'apt-get install libhwy-dev nlohmann-json3-dev libcli11-dev$' \
  "${configure[@]}" -DCMAKE_DISABLE_FIND_PACKAGE_{hwy,nlohmann_json,CLI11}=ON
grep -q 'conda-forge libhwy nlohmann_json cli11$' <<<"$output" || fail "names them for conda"

# A UCX and an MPI that are there but cannot be used, and an nvcc without a host compiler.
mkdir -p "$work/broken/ucp/api"
echo '#error' | tee "$work/broken/mpi.h" >"$work/broken/ucp/api/ucp.h"
rm -r "$work/build"
broken=(env CUDAHOSTCXX=/bin/false CFLAGS="-I$work/broken" CXXFLAGS="-I$work/broken"
  "${configure[@]}" -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON)
expect "configures without pkg-config, and with broken options" 0 'Build files' "${broken[@]}"
for part in CUDA MPI UCX; do
  grep -q "Building without $part: " <<<"$output" || fail "does without $part"
done
expect "insists when told to" 1 'SHARDWISE_UCX is on, but no UCX' \
  "${broken[@]}" -DSHARDWISE_CUDA=OFF -DSHARDWISE_MPI=OFF -DSHARDWISE_UCX=ON

# A user who is not root, has a sudo that refuses, and lacks every package.
mkdir "$work/bin"
stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"$work/bin/$1" && chmod +x "$work/bin/$1"; }
stand_in id 'echo 1000'
stand_in sudo 'exit 1'
stand_in dpkg-query 'exit 1'
stand_in apt-get "echo \"\$*\" >>'$work/apt.log'; case \"\$*\" in *libucx-dev*) exit 100 ;; esac"
setup=(env PATH="$work/bin:$PATH" "$source/tools/setup" ucx examples)
expect "goes on without root" 0 'uses what it finds.* libucx-dev' "${setup[@]}"
[ ! -e "$work/apt.log" ] || fail "leaves apt alone without root"
stand_in id 'echo 0'
expect "goes on without a package that apt lacks" 0 'Going on without libucx-dev' "${setup[@]}"
grep -q 'recommends libopenblas-dev$' "$work/apt.log" || fail "installs the other packages"
finish
