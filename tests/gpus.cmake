# What is only about GPUs, and the suites again over the p2p transport.
if(NOT SHARDWISE_HAS_CUDA)
  return()
endif()

add_suite(gpu 8 gpu/graphs_test.cpp gpu/p2p_test.cpp gpu/traffic_test.cpp)
add_test(NAME ptx COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/ptx_test.sh ${CMAKE_CUDA_COMPILER})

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
add_p2p_test(gpu 5 Graphs.*:*SteadyStep*)

if(SHARDWISE_BENCHMARKS)
  add_custom_target(gpu_kit_programs DEPENDS shardwise_cli gpu_kernel_bench gpu_collective_bench
    kernel_tests comm_tests engine_tests training_tests gpu_tests)
  add_test(NAME gpu-kit COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/kit_test.sh ${bin} ${simulator})
  set_tests_properties(gpu-kit PROPERTIES SKIP_RETURN_CODE 77)
endif()
