#!/usr/bin/env bash
# install_test.sh BUILD_DIR SOURCE_DIR
source "$(dirname "$0")/checks.sh"
example=$2/examples/minimal.c
prefix=$work/moved

expect "installs" 0 libshardwise cmake --install "$1" --prefix "$work/first"
mv "$work/first" "$prefix"
library=$(find "$prefix" -name libshardwise.so)
output=$(nm -D --defined-only "$library" | grep -v ' sw_') && fail "exports only the C API"
output=$(ldd "$library" | grep -E 'cuda|nccl|mpi') && fail "links neither CUDA nor MPI"

flags=$(PKG_CONFIG_PATH=$(dirname "$library")/pkgconfig pkg-config --cflags --libs shardwise)
# shellcheck disable=SC2086
cc -std=c99 -pedantic -Werror "$example" $flags -o "$work/by-pkg-config" || fail "builds by pkg-config"
expect "runs by pkg-config" 0 'w = 0\.50' "$prefix/bin/shardwise" run -n 2 -- "$work/by-pkg-config"

# try_cmake NAME COMMAND OPTION...
try_cmake() {
  mkdir "$work/$1"
  cat >"$work/$1/CMakeLists.txt" <<EOF
cmake_minimum_required(VERSION 3.20)
project(client C)
$2
add_executable(client "$example")
target_link_libraries(client shardwise::shardwise)
EOF
  expect "configures by $1" 0 . cmake -G Ninja -S "$work/$1" -B "$work/$1/build" "${@:3}"
  output=$(cmake --build "$work/$1/build" --target client 2>&1) || fail "builds by $1"
  expect "runs by $1" 0 'w = 0\.00' "$work/$1/build/client"
}
try_cmake find_package 'find_package(shardwise 1.0 REQUIRED)' -DCMAKE_PREFIX_PATH="$prefix"
try_cmake add_subdirectory "add_subdirectory(\"$2\" shardwise)" -DSHARDWISE_CUDA=OFF -DSHARDWISE_MPI=OFF

# A module that it finds says why it has no GPU, or names one.
for module in "$1"/bin/libshardwise-{cuda,openmpi,mpich}-*; do
  [ -e "$module" ] || continue
  output=$("$prefix/bin/shardwise" info | grep -E "^  $([[ $module = *-cuda-* ]] && echo cuda || echo mpi) ")
  [[ $output != *module* && $output != *libshardwise* ]] || fail "the moved install finds ${module##*/}"
done
finish
