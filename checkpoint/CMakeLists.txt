shardwise_sources(
  archive.cpp consolidation.cpp describe.cpp file.cpp folder.cpp index.cpp loader.cpp manifest.cpp match.cpp
  safetensors.cpp saver.cpp snapshot.cpp tensor_file.cpp)
