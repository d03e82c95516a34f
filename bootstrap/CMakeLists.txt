shardwise_sources(
  ancestors.cpp join.cpp launch_env.cpp master_rendezvous.cpp rendezvous.cpp
  store_rendezvous.cpp torchrun_store.cpp ucx.cpp wire_rendezvous.cpp)
