shardwise_sources(
  archive.cpp commit.cpp consolidation.cpp describe.cpp file.cpp folder.cpp folder_lock.cpp frozen.cpp
  index.cpp latest.cpp legacy_set.cpp loader.cpp local_state.cpp manifest.cpp match.cpp resume.cpp
  rotation.cpp safetensors.cpp saver.cpp serializer.cpp tensor_file.cpp
  snapshots/catalog.cpp snapshots/reader.cpp snapshots/take.cpp snapshots/write_out.cpp)
