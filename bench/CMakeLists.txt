include(${PROJECT_SOURCE_DIR}/third_party/benchmark.cmake)

add_executable(kernel_bench kernels.cpp)
target_link_libraries(kernel_bench PRIVATE shardwise benchmark::benchmark Threads::Threads)

add_executable(plan_bench plan.cpp)
target_link_libraries(plan_bench PRIVATE shardwise benchmark::benchmark)

add_executable(checkpoint_bench checkpoints.cpp)
target_link_libraries(checkpoint_bench PRIVATE shardwise)

add_executable(job_bench jobs.cpp)
target_link_libraries(job_bench PRIVATE shardwise)

if(TARGET mpi::openmpi)
  add_executable(collective_bench collectives.cpp)
  target_link_libraries(collective_bench PRIVATE shardwise mpi::openmpi)
endif()

if(SHARDWISE_HAS_CUDA)
  add_executable(gpu_kernel_bench gpu/kernels.cu)
  target_link_libraries(gpu_kernel_bench PRIVATE shardwise CUDA::cudart)

  add_executable(gpu_collective_bench gpu/collectives.cpp)
  target_link_libraries(gpu_collective_bench PRIVATE shardwise CUDA::cudart NCCL::nccl ${CMAKE_DL_LIBS})
endif()
