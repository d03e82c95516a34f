shardwise_sources(
  callbacks.cpp checkpoint.cpp collectives.cpp comm.cpp config.cpp core.cpp defaults.cpp engine.cpp info.cpp
  insight.cpp kernels.cpp messages.cpp rpc.cpp sampler.cpp snapshot.cpp spawn.cpp state.cpp)
