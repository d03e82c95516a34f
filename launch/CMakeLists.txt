shardwise_sources(
  attempt.cpp descendants.cpp membership.cpp report.cpp restart_policy.cpp snapshot_client.cpp
  snapshot_protocol.cpp snapshot_slots.cpp spawn.cpp stall_watch.cpp stop_signals.cpp
  supervisor.cpp supervisor_link.cpp workers.cpp)
