shardwise_sources(
  barriers.cpp handler_pool.cpp worker.cpp)
