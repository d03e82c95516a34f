set(simulator none)
shardwise_find(zstd HEADER zstd.h LIBRARIES zstd)
if(TARGET NCCL::nccl AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13 AND zstd_FOUND)
  set(GPUSIM_BUILD_TESTS ON)
  add_subdirectory(gpusim)
  set(simulator $<TARGET_FILE:gpusim::run>)
endif()

# add_cuda_test(NAME GPUS COMMAND...) runs on that many real GPUs, or else on the simulator.
function(add_cuda_test name gpus)
  if(SHARDWISE_HAS_CUDA)
    add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on-gpus ${gpus} ${simulator} ${ARGN})
  else()
    add_test(NAME ${name} COMMAND sh -c "echo CUDA is skipped: this build has no CUDA module. && exit 77")
  endif()
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

add_library(test_support OBJECT
  support/barrier_hook.cpp support/codecs.cpp support/device.cpp support/numbers.cpp
  support/pretended_machines.cpp support/ranks.cpp support/reference.cpp)
target_link_libraries(test_support PUBLIC shardwise_objects GTest::gtest)
target_link_options(test_support INTERFACE LINKER:--wrap=_ZN9shardwise3shm5Group7barrierEv
  LINKER:--wrap=_ZN9shardwise3net12this_machineEv
  LINKER:--wrap=_ZN9shardwise3net8needs_ipERKSt6vectorImSaImEE)
if(SHARDWISE_HAS_CUDA)
  target_compile_definitions(test_support PRIVATE SHARDWISE_TEST_CUDA)
  target_link_libraries(test_support PUBLIC CUDA::cudart)
  add_dependencies(test_support shardwise_cuda)
endif()

# add_suite(NAME GPUS FILE...) is a test program, run as NAME.host and, if GPUS > 0, NAME.cuda.
function(add_suite name gpus)
  add_library(${name}_objects OBJECT ${ARGN})
  target_link_libraries(${name}_objects PUBLIC test_support)
  # Only the collectives' tests compute enough, and run often enough, to be worth optimizing.
  if(name STREQUAL comm AND NOT SHARDWISE_SANITIZER)
    target_compile_options(${name}_objects PRIVATE -O1)
  else()
    target_compile_options(${name}_objects PRIVATE -O0)
  endif()
  add_executable(${name}_tests)
  # The linker keeps the first copy of an inline function, which should be an optimized one.
  target_link_libraries(${name}_tests PRIVATE test_support shardwise_objects ${name}_objects GTest::gtest_main)
  if(NOT SHARDWISE_SANITIZER)
    add_dependencies(${name}_tests shardwise)  # For the modules beside it.
  endif()
  if(NOT name STREQUAL gpu)
    add_test(NAME ${name}.host COMMAND ${name}_tests --gtest_filter=-*/cuda:CutLink.*:Link.*)
  endif()
  if(gpus GREATER 0)
    add_cuda_test(${name}.cuda ${gpus} $<TARGET_FILE:${name}_tests> --gtest_filter=*/cuda-CutLink.*)
  endif()
endfunction()

add_suite(kernel 1
  kernels/checksum_test.cpp kernels/codec_test.cpp kernels/flatten_test.cpp kernels/main.cpp
  kernels/norm_test.cpp kernels/update_test.cpp)
add_suite(comm 8
  comm/collectives_test.cpp comm/communicator_test.cpp comm/cut_link_test.cpp comm/failure_test.cpp
  comm/guarantees_test.cpp comm/joining_test.cpp comm/messages_test.cpp comm/numerics_test.cpp
  comm/resources_test.cpp comm/uneven_test.cpp comm/windows_test.cpp)
add_suite(multinode 3
  multinode/callbacks_test.cpp multinode/machines_test.cpp multinode/sockets_test.cpp)
if(TARGET shardwise_ucx)
  target_sources(multinode_objects PRIVATE multinode/ucx_test.cpp)
endif()
add_suite(rpc 3 rpc/rpc_test.cpp)
add_suite(spawn 4
  launch/restart_policy_test.cpp launch/snapshot_test.cpp launch/soak_test.cpp launch/spawn_test.cpp)
add_library(fake_driver SHARED launch/fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake_driver)
target_compile_definitions(spawn_objects PRIVATE FAKE_DRIVER="$<TARGET_FILE:fake_driver>")
add_dependencies(spawn_tests fake_driver)
add_suite(engine 4
  engine/allocator_test.cpp engine/batches_test.cpp engine/cases_test.cpp engine/compression_test.cpp
  engine/gather_matcher_test.cpp engine/gathering_test.cpp engine/gradients_test.cpp
  engine/layout_test.cpp engine/misuse_test.cpp engine/own_units_test.cpp engine/precision_test.cpp
  engine/reads_test.cpp engine/skips_test.cpp engine/small_state_test.cpp engine/state_test.cpp
  engine/streams_test.cpp engine/writes_test.cpp)
add_suite(insight 4 engine/common_weights_test.cpp engine/idle_memory_test.cpp
  engine/link_test.cpp engine/memory_test.cpp engine/profile_test.cpp)
if(SHARDWISE_HAS_CUDA)
  add_library(nvtx_printer MODULE support/nvtx_printer.cpp)
  target_link_libraries(nvtx_printer PRIVATE CUDA::toolkit)
  target_compile_definitions(insight_objects PRIVATE NVTX_PRINTER="$<TARGET_FILE:nvtx_printer>")
  add_dependencies(insight_tests nvtx_printer)
endif()
add_suite(training 8
  engine/property_test.cpp engine/scenario.cpp engine/training.cpp engine/training_test.cpp)
add_suite(api 0 api/allocation_test.cpp api/arguments_test.cpp api/functions.cpp)
target_compile_definitions(api_objects PRIVATE HEADERS="${PROJECT_SOURCE_DIR}/include/shardwise")
add_suite(sampler 0 samplers/dealing_test.cpp samplers/resuming_test.cpp samplers/shuffle_test.cpp)
add_suite(fuzz 0
  fuzz/files.cpp fuzz/frames.cpp fuzz/launchers.cpp fuzz/messages.cpp fuzz/snapshots.cpp
  fuzz/refusals_test.cpp fuzz/targets_test.cpp)
add_suite(checkpoint 5
  checkpoint/consolidation_test.cpp checkpoint/crash_test.cpp checkpoint/damage_test.cpp
  checkpoint/engines_test.cpp checkpoint/fewer_bits_test.cpp checkpoint/frozen_test.cpp
  checkpoint/loading_test.cpp checkpoint/resharding_test.cpp checkpoint/rotation_test.cpp
  checkpoint/types_test.cpp)
target_compile_definitions(checkpoint_objects PRIVATE
  RELEASED_CHECKPOINT="${CMAKE_CURRENT_SOURCE_DIR}/release/checkpoint")
# So that crash_test.cpp can watch these calls, and make them fail.
target_link_options(checkpoint_tests PRIVATE LINKER:--wrap=write,--wrap=fsync,--wrap=rename,--wrap=pread)

if(SHARDWISE_SANITIZER)
  include(${CMAKE_CURRENT_SOURCE_DIR}/sanitizers.cmake)
  return()
endif()

set(bin ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set(scripts ${CMAKE_CURRENT_SOURCE_DIR}/cli)
add_test(NAME launcher COMMAND ${scripts}/launcher_test.sh ${bin})
add_test(NAME plan COMMAND ${scripts}/plan_test.sh ${bin})
# `make test` makes this environment.
add_test(NAME interchange COMMAND ${PROJECT_BINARY_DIR}/venv/bin/python
  ${CMAKE_CURRENT_SOURCE_DIR}/checkpoint/interchange_test.py ${bin})
add_test(NAME examples.host COMMAND ${scripts}/examples_test.sh ${bin} ${PROJECT_SOURCE_DIR})
add_cuda_test(examples.cuda 2 ${bin}/shardwise run -n 2 -- ${bin}/train_cuda)
add_test(NAME install COMMAND ${scripts}/install_test.sh ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR})
add_test(NAME subproject COMMAND ${scripts}/subproject_test.sh ${PROJECT_SOURCE_DIR})
add_test(NAME dependencies COMMAND ${scripts}/dependencies_test.sh ${PROJECT_SOURCE_DIR})

set(mpi_headers "")
if(SHARDWISE_MPI_FAMILIES)
  list(GET SHARDWISE_MPI_FAMILIES 0 family)
  set(mpi_headers $<TARGET_PROPERTY:mpi::${family},INTERFACE_INCLUDE_DIRECTORIES>)
endif()
add_test(NAME manual COMMAND_EXPAND_LISTS COMMAND ${scripts}/manual_test.sh ${bin} ${PROJECT_SOURCE_DIR}
  "-I$<JOIN:.;${mpi_headers};${CUDAToolkit_INCLUDE_DIRS},;-I>")

# What has been released goes on working.
set(release ${CMAKE_CURRENT_SOURCE_DIR}/release)
add_test(NAME release.abi COMMAND ${release}/abi $<TARGET_FILE:shardwise>)
set_tests_properties(release.abi PROPERTIES SKIP_RETURN_CODE 77)
add_executable(released_client release/client.c)
target_link_libraries(released_client PRIVATE shardwise m)
add_test(NAME release.client
  COMMAND ${bin}/shardwise run -n 3 -- $<TARGET_FILE:released_client> resume ${release}/checkpoint)

include(${CMAKE_CURRENT_SOURCE_DIR}/gpus.cmake)
include(${CMAKE_CURRENT_SOURCE_DIR}/machines.cmake)
if(SHARDWISE_PYTHON)
  include(${CMAKE_CURRENT_SOURCE_DIR}/python.cmake)
endif()

# These repeat the others at length, or on another transport. `make test-slow` runs them.
get_property(slow DIRECTORY PROPERTY TESTS)
list(FILTER slow INCLUDE REGEX
  "^(training\\.|(insight|demo)\\.cuda|ptx|gpu-kit|subproject|dependencies|python\\.(architectures|examples|lightning|machines|pretrained|trainer|tutorial)|(openmpi|mpich)($|\\.))|\\.(p2p\\.[^2]|machines)")
set_tests_properties(${slow} PROPERTIES LABELS slow)

# The longest start first, so that none runs alone at the end.
get_property(long DIRECTORY PROPERTY TESTS)
list(FILTER long INCLUDE REGEX
  "^(python\\.(shard|guards|loops|lightning|examples|pretrained|trainer|restarts\\.machines)|training\\.(cuda|host)|engine\\.cuda|comm\\.host|openmpi\\.machines|subproject)$")
set_tests_properties(${long} PROPERTIES COST 100)
