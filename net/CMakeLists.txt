shardwise_sources(
  address.cpp endpoint.cpp frame.cpp handshake.cpp route.cpp service.cpp token.cpp)
