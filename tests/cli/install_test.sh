#!/usr/bin/env bash
# install_test.sh BUILD_DIR SOURCE_DIR
source "$(dirname "$0")/checks.sh"
example=$2/examples/minimal.c
prefix=$work/moved

expect "installs" 0 libshardwise cmake --install "$1" --prefix "$work/first"
mv "$work/first" "$prefix"
library=$(find "$prefix" -name libshardwise.so)
output=$(nm -D --defined-only "$library" | grep -v ' sw_') && fail "exports only the C API"
output=$(ldd "$library" | grep -E 'cuda|nccl|mpi|libuc[pst]') && fail "links none of CUDA, MPI and UCX"

flags=$(PKG_CONFIG_PATH=$(dirname "$library")/pkgconfig pkg-config --cflags --libs shardwise)
# shellcheck disable=SC2086
cc -std=c99 -pedantic -Werror "$example" $flags -o "$work/by-pkg-config" || fail "builds by pkg-config"
expect "runs by pkg-config" 0 'w = 0\.50' "$prefix/bin/shardwise" run -n 2 -- "$work/by-pkg-config"

"$(dirname "$0")/cmake_client_test.sh" "$example" 'find_package(shardwise 1.0 REQUIRED)' \
  -DCMAKE_PREFIX_PATH="$prefix" || fail "serves find_package"

# A module that it finds says why it has no GPU, or names one.
for module in "$1"/bin/libshardwise-{cuda,openmpi,mpich,ucx}-*; do
  [ -e "$module" ] || continue
  row=$(grep -oE 'cuda|mpi|ucx' <<<"${module##*/}")
  output=$("$prefix/bin/shardwise" info | grep -E "^  $row ")
  [[ $output != *module* && $output != *libshardwise* ]] || fail "the moved install finds ${module##*/}"
done
finish
