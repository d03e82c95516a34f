include(${PROJECT_SOURCE_DIR}/third_party/openblas.cmake)

add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE shardwise)

add_executable(rpc_train rpc_train.c)
target_link_libraries(rpc_train PRIVATE shardwise m)

add_executable(train_lm lm/model.c lm/train.c)
target_link_libraries(train_lm PRIVATE shardwise PkgConfig::OpenBLAS m)

if(SHARDWISE_HAS_CUDA)
  add_executable(train_cuda train_cuda.cu)
  target_link_libraries(train_cuda PRIVATE shardwise CUDA::cudart)
endif()
