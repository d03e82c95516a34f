shardwise_sources(
  checkpoint.cpp comm.cpp config.cpp core.cpp engine.cpp info.cpp insight.cpp kernels.cpp
  sampler.cpp state.cpp)
