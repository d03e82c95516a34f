shardwise_sources(comm.cpp core.cpp engine.cpp info.cpp kernels.cpp sampler.cpp)
