add_executable(kernel_bench kernels.cpp)
target_link_libraries(kernel_bench PRIVATE shardwise benchmark::benchmark nlohmann_json::nlohmann_json Threads::Threads)

add_executable(engine_bench engine.cpp)
target_link_libraries(engine_bench PRIVATE shardwise nlohmann_json::nlohmann_json)

add_executable(small_state_bench small_state.cpp)
target_link_libraries(small_state_bench PRIVATE shardwise nlohmann_json::nlohmann_json)

add_executable(plan_bench plan.cpp)
target_link_libraries(plan_bench PRIVATE shardwise benchmark::benchmark)

add_executable(checkpoint_bench checkpoints.cpp)
target_link_libraries(checkpoint_bench PRIVATE shardwise)

add_executable(job_bench jobs.cpp)
target_link_libraries(job_bench PRIVATE shardwise)

add_custom_target(host_benchmarks
  DEPENDS shardwise_cli kernel_bench engine_bench small_state_bench plan_bench checkpoint_bench
  job_bench)

function(add_mpi_benchmark name source family)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE shardwise mpi::${family} nlohmann_json::nlohmann_json)
  add_dependencies(host_benchmarks ${name})
endfunction()
foreach(family IN LISTS SHARDWISE_MPI_FAMILIES)
  add_mpi_benchmark(collective_bench_${family} collectives.cpp ${family})
endforeach()
if(TARGET mpi::openmpi)
  add_mpi_benchmark(machines_bench machines.cpp openmpi)
endif()

if(SHARDWISE_HAS_CUDA)
  add_executable(gpu_engine_bench gpu/engine.cpp)
  target_link_libraries(gpu_engine_bench PRIVATE shardwise CUDA::cudart Threads::Threads)
  add_executable(gpu_kernel_bench gpu/kernels.cu)
  target_link_libraries(gpu_kernel_bench PRIVATE shardwise CUDA::cudart)
endif()
if(TARGET NCCL::nccl)
  add_executable(gpu_collective_bench gpu/collectives.cpp)
  target_link_libraries(gpu_collective_bench PRIVATE shardwise CUDA::cudart NCCL::nccl ${CMAKE_DL_LIBS})
endif()
