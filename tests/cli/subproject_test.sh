#!/usr/bin/env bash
# subproject_test.sh SOURCE_DIR
# A project that fetches Shardwise builds only the library, and builds it optimized.
source "$(dirname "$0")/checks.sh"
source "$(dirname "$0")/cmake_client.sh"

client "$1/examples/minimal.c" "include(FetchContent)
FetchContent_Declare(shardwise SOURCE_DIR \"$1\")
FetchContent_MakeAvailable(shardwise)" shardwise
configure() {
  expect "configures with $*" 0 . cmake -S "$work/client" -B "$work/build" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DSHARDWISE_CUDA=OFF -DSHARDWISE_MPI=OFF -DSHARDWISE_UCX=OFF -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON "$@"
}

for type in Debug ""; do
  configure -DCMAKE_BUILD_TYPE=$type
  commands=$(grep '"command"' "$work/build/compile_commands.json")
  output=$(grep -v ' -O3 ' <<<"$commands")
  [[ $output == *client.dir* && $(wc -l <<<"$output") = 1 ]] || fail "optimizes all but the client in '$type'"
  output=$(grep -vE '(client|shardwise_objects)\.dir' <<<"$commands") && fail "compiles only the library"
done

# The optimizer would take most of this test's time.
configure -DSHARDWISE_ALWAYS_OPTIMIZE=OFF
output=$(cmake --build "$work/build" -j 2 2>&1) || fail "builds"
expect "runs" 0 'w = 0\.00' "$work/build/client"
output=$(find "$work/build" -name libshardwise.a -o -name shardwise -type f | grep .) && fail "links nothing else"
finish
