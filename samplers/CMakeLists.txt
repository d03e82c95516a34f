shardwise_sources(sampler.cpp shuffle.cpp)
