shardwise_sources(
  descendants.cpp report.cpp spawn.cpp supervisor.cpp supervisor_link.cpp)
