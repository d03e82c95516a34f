# The suites again, on network namespaces that stand for machines, and under mpirun.
set(on_machines ${CMAKE_CURRENT_SOURCE_DIR}/on-machines)

# add_machines_test(NAME MACHINES COMMAND...)
function(add_machines_test name)
  add_test(NAME ${name} COMMAND ${on_machines} ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# These are about one machine, or arrange their own.
set(one_machine "SharedMemory.*:Hierarchy.*:Joining.*:Launchers.*:HugeCounts.PassThroughFlatten")
# mpirun ends a job when a rank dies, and starts all of them. mpirun_test.sh covers what it can.
set(killing "*Killed*:*Stopped*:*NeverStarts*:*ChildThatItForked*:*RankThatDies*")

foreach(suite comm engine rpc)
  add_machines_test(${suite}.machines 2
    $<TARGET_FILE:${suite}_tests> --gtest_filter=-*/cuda:${one_machine}:HugeCounts.*)
endforeach()
add_machines_test(training.machines 2 env SCENARIOS=2 $<TARGET_FILE:training_tests>
  --gtest_filter=*ItsOwnUnits/host:*FewerBits/host)
add_machines_test(insight.machines 4 $<TARGET_FILE:insight_tests> --gtest_filter=Link.*)
# Those run over UCX if it is built. Our own sockets then get the tests of lost and late ranks too.
if(TARGET shardwise_ucx)
  add_machines_test(comm.machines.tcp 2 env SHARDWISE_TRANSPORT=tcp $<TARGET_FILE:comm_tests>
    --gtest_filter=LostRank.*:LostPeer.*:CutLink.*:Collectives.WorkInAndOut*-*/cuda)
  add_test(NAME multinode.ucx COMMAND env SHARDWISE_TRANSPORT=ucx $<TARGET_FILE:multinode_tests>
    --gtest_filter=Machines.*-*OnlySharedMemory*)
else()
  add_test(NAME multinode.ucx
    COMMAND sh -c "echo UCX is skipped: this build has no UCX module. && exit 77")
  set_tests_properties(multinode.ucx PROPERTIES SKIP_RETURN_CODE 77)
endif()
add_machines_test(launchers.machines 2 ${scripts}/machines_test.sh ${bin})
if(SHARDWISE_HAS_CUDA)
  foreach(suite comm engine)
    add_machines_test(${suite}.machines.cuda 2 ${CMAKE_CURRENT_SOURCE_DIR}/on-gpus 4 ${simulator}
      $<TARGET_FILE:${suite}_tests> --gtest_filter=*/cuda-${one_machine}:Collectives.Work*)
  endforeach()
endif()

foreach(family IN LISTS SHARDWISE_MPI_FAMILIES)
  add_executable(${family}_tests support/mpi_main.cpp)
  target_link_libraries(${family}_tests PRIVATE
    test_support shardwise_objects comm_objects engine_objects training_objects mpi::${family})
  add_dependencies(${family}_tests shardwise)
  add_executable(${family}_program launch/mpi_program.cpp)
  target_link_libraries(${family}_program PRIVATE shardwise mpi::${family})

  set(suites ${CMAKE_CURRENT_SOURCE_DIR}/under-mpirun ${family} 5 $<TARGET_FILE:${family}_tests>)
  set(filter --gtest_filter=-*/cuda:${one_machine}:${killing}:*EightRanks*:ManyHosts.*)
  # The slowest tests run in one arrangement each, and not again for a second MPI.
  set(slow_1 HugeCounts.*:Collectives.WorkInAndOut*)
  set(slow_2 AnyModel.*:Compression.*:*Training.*:Collectives.WorkWithEach*)
  if(NOT SHARDWISE_MPI_FAMILIES MATCHES ^${family})
    string(APPEND filter :${slow_1}:${slow_2})
  endif()
  if(family STREQUAL mpich)
    string(APPEND filter :CutLink.*)  # Its data does not take the link: see under-mpirun.
  endif()
  add_machines_test(${family} 0 env SHARDWISE_TRANSPORT=mpi ${suites} ${filter}:${slow_2}:CutLink.*)
  add_machines_test(${family}.machines 2 ${suites} ${filter}:${slow_1})
  set_tests_properties(${family}.machines PROPERTIES ENVIRONMENT SCENARIOS=3)
  add_machines_test(mpirun.${family} 0 ${scripts}/mpirun_test.sh ${bin} ${family})
  add_machines_test(mpirun.${family}.machines 2 ${scripts}/mpirun_test.sh ${bin} ${family})
endforeach()
if(NOT SHARDWISE_MPI_FAMILIES)
  add_test(NAME mpi COMMAND sh -c "echo MPI is skipped: this build has no MPI module. && exit 77")
  set_tests_properties(mpi PROPERTIES SKIP_RETURN_CODE 77)
endif()
