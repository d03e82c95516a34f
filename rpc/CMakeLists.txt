shardwise_sources(
  handler_pool.cpp meetings.cpp worker.cpp)
