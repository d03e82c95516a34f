add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE shardwise)

add_executable(rpc_train rpc_train.c)
target_link_libraries(rpc_train PRIVATE shardwise m)

add_executable(train_lm lm/model.c lm/ops_host.c lm/train.c)
target_link_libraries(train_lm PRIVATE shardwise third_party::openblas m)

if(SHARDWISE_HAS_CUDA)
  add_executable(train_lm_cuda lm/model.c lm/ops_cuda.cu lm/train.c)
  target_compile_options(train_lm_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
  target_link_libraries(train_lm_cuda PRIVATE shardwise CUDA::cudart m)

  add_executable(train_cuda train_cuda.cu)
  target_link_libraries(train_cuda PRIVATE shardwise CUDA::cudart)
endif()

if(SHARDWISE_PYTHON)
  include(${PROJECT_SOURCE_DIR}/third_party/libtorch.cmake)
endif()
if(TARGET libtorch)
  add_executable(train_libtorch libtorch/train.cpp)
  target_link_libraries(train_libtorch PRIVATE shardwise libtorch)
  # The work is in libtorch, whose headers take long to optimize.
  target_compile_options(train_libtorch PRIVATE -O0)
endif()
