shardwise_sources(
  agreement.cpp config.cpp engine.cpp gradient_buffers.cpp layout.cpp reducer.cpp tally.cpp
  updater.cpp weights.cpp)
