# What is only about GPUs, and the suites again over the p2p transport.
if(NOT SHARDWISE_HAS_CUDA)
  return()
endif()

add_suite(gpu 8
  gpu/graphs_test.cpp gpu/nccl_test.cpp gpu/p2p_test.cpp gpu/traffic_test.cpp gpu/waiting_test.cpp)
add_test(NAME ptx COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/ptx_test.sh ${CMAKE_CUDA_COMPILER}
  $<$<BOOL:${SHARDWISE_WERROR}>:--Werror=all-warnings> COMMAND_EXPAND_LISTS)

add_cuda_test(demo.cuda 2 ${CMAKE_CURRENT_SOURCE_DIR}/gpu/demo_test.sh ${bin} 5 4 nccl p2p)

# add_p2p_test(SUITE SEED FILTER): the seed is that of the simulator's scheduling.
function(add_p2p_test suite seed filter)
  add_cuda_test(${suite}.p2p.${seed} 8 env SHARDWISE_TRANSPORT=p2p GPUSIM_SEED=${seed}
    $<TARGET_FILE:${suite}_tests> --gtest_filter=${filter})
endfunction()

add_p2p_test(comm 1 */cuda-CutLink.*:Launchers.*)
add_p2p_test(comm 2 Collectives.*/cuda:Windows.*/cuda)
add_p2p_test(engine 3 */cuda)
add_p2p_test(training 4 */cuda-*RepeatsBitForBit*:*AnyNorm*)
set_tests_properties(training.p2p.4 PROPERTIES ENVIRONMENT SCENARIOS=2)
add_p2p_test(gpu 5 Graphs.*:*SteadyStep*:*EightRanks*:*Waiting.*)

if(SHARDWISE_BENCHMARKS AND SHARDWISE_PYTHON AND TARGET NCCL::nccl)
  add_custom_target(gpu_kit_programs DEPENDS shardwise_cli _core train_lm train_lm_cuda
    gpu_collective_bench gpu_engine_bench gpu_kernel_bench
    comm_tests engine_tests gpu_tests kernel_tests training_tests)
  add_test(NAME gpu-kit COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/kit_test.sh ${PROJECT_BINARY_DIR}
    ${Python_EXECUTABLE} ${simulator})
  set_tests_properties(gpu-kit PROPERTIES SKIP_RETURN_CODE 77)
endif()
