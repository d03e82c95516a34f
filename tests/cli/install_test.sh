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

cat >"$work/CMakeLists.txt" <<EOF
cmake_minimum_required(VERSION 3.20)
project(client C)
find_package(shardwise REQUIRED)
add_executable(client "$example")
target_link_libraries(client shardwise::shardwise)
EOF
expect "is found by CMake" 0 . cmake -S "$work" -B "$work/build" -DCMAKE_PREFIX_PATH="$prefix"
expect "builds by CMake" 0 . cmake --build "$work/build"
expect "runs alone" 0 'w = 0\.00' "$work/build/client"
finish
