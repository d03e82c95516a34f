#!/usr/bin/env bash
# install_test.sh BUILD_DIR SOURCE_DIR
source "$(dirname "$0")/checks.sh"
source "$(dirname "$0")/cmake_client.sh"
example=$2/examples/minimal.c
prefix=$work/moved

expect "installs" 0 libshardwise cmake --install "$1" --prefix "$work/first"

# by_pkg_config PREFIX PACKAGE builds $work/PACKAGE.
by_pkg_config() {
  local folder flags
  folder=$(find "$1" -name pkgconfig)
  flags=$(PKG_CONFIG_PATH=$folder pkg-config --cflags --libs "$2")
  # shellcheck disable=SC2086
  output=$(cc -std=c99 -pedantic -Werror "$example" $flags -o "$work/$2" 2>&1) || fail "builds with $2"
}

by_pkg_config "$work/first" shardwise
pkgconfig=$(find "$work/first" -name pkgconfig)
mv "$pkgconfig" "$work/aside"
expect "runs without the pkgconfig folder" 0 'w = 0\.00' "$work/shardwise"
mv "$work/aside" "$pkgconfig"

mv "$work/first" "$prefix"
library=$(find "$prefix" -name libshardwise.so)
output=$(nm -D --defined-only "$library" | grep -v ' sw_') && fail "exports only the C API"
output=$(ldd "$library" | grep -E 'cuda|nccl|mpi|libuc[pst]') && fail "links none of CUDA, MPI and UCX"

by_pkg_config "$prefix" shardwise
expect "runs after a move" 0 'w = 0\.50' "$prefix/bin/shardwise" run -n 2 -- "$work/shardwise"
by_pkg_config "$prefix" shardwise-static
expect "runs with the static library" 0 'w = 0\.50' \
  "$prefix/bin/shardwise" run -n 2 -- "$work/shardwise-static"
output=$(ldd "$work/shardwise-static" | grep libshardwise) && fail "needs no shared library of ours"
output=$(nm -C --defined-only "$(dirname "$library")/libshardwise.a" | grep -m1 '[ <]asio::') &&
  fail "the static library leaves Asio's names to the program"

for target in shardwise static; do
  client "$example" 'find_package(shardwise 1.0 REQUIRED)' $target
  expect "configures for $target" 0 . cmake -S "$work/client" -B "$work/$target-build" -DCMAKE_PREFIX_PATH="$prefix"
  expect "builds with $target" 0 . cmake --build "$work/$target-build"
  expect "runs with $target" 0 'w = 0\.00' "$work/$target-build/client"
done

# A module that it finds says why it has no GPU, or names one.
for module in "$1"/bin/libshardwise-{cuda,openmpi,mpich,ucx}-*; do
  [ -e "$module" ] || continue
  row=$(grep -oE 'cuda|mpi|ucx' <<<"${module##*/}")
  output=$("$prefix/bin/shardwise" info | grep -E "^  $row ")
  [[ $output != *module* && $output != *libshardwise* ]] || fail "the moved install finds ${module##*/}"
done
finish
