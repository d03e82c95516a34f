#!/usr/bin/env bash
# cmake_client_test.sh EXAMPLE COMMAND [OPTION...]
# Builds and runs the example in a CMake project of its own, which gets Shardwise by that command.
source "$(dirname "$0")/checks.sh"

cat >"$work/CMakeLists.txt" <<EOF
cmake_minimum_required(VERSION 3.20)
project(client C)
$2
add_executable(client "$1")
target_link_libraries(client shardwise::shardwise)
EOF
expect "configures" 0 . cmake -G Ninja -S "$work" -B "$work/build" "${@:3}"
output=$(cmake --build "$work/build" --target client 2>&1) || fail "builds"
expect "runs" 0 'w = 0\.00' "$work/build/client"
finish
