# client EXAMPLE COMMANDS TARGET
# Writes a CMake project in $work/client, which gets Shardwise by those commands and links the
# example with shardwise::TARGET.
client() {
  mkdir -p "$work/client"
  cat >"$work/client/CMakeLists.txt" <<EOF
cmake_minimum_required(VERSION 3.20)
project(client C)
$2
add_executable(client "$1")
target_link_libraries(client shardwise::$3)
EOF
}
