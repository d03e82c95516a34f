add_executable(shardwise_cli
  binding.cpp checkpoint.cpp launcher.cpp main.cpp model.cpp plan.cpp tagger.cpp)
set_target_properties(shardwise_cli PROPERTIES OUTPUT_NAME shardwise)
# For the constants of core/timeouts.hpp. Everything else goes through the C API.
target_include_directories(shardwise_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(shardwise_cli PRIVATE shardwise CLI11::CLI11 Threads::Threads)
