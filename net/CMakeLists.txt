shardwise_sources(
  address.cpp frame.cpp handshake.cpp network.cpp route.cpp token.cpp)
