cmake_minimum_required(VERSION 3.25)

file(STRINGS include/shardwise/core.h version_lines REGEX "^#define SW_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version_lines}")
list(JOIN version . version)
project(shardwise VERSION ${version} LANGUAGES C CXX
  DESCRIPTION "Sharded data-parallel training behind a C API")

set(SHARDWISE_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (if there is a toolkit)")
set(SHARDWISE_MPI AUTO CACHE STRING "Build the MPI modules: ON, OFF, or AUTO (for each MPI there is)")
set(SHARDWISE_UCX AUTO CACHE STRING "Build the UCX module: ON, OFF, or AUTO (if there is a UCX)")
option(SHARDWISE_ALL_GPUS "Compile for every GPU from sm_75 on, and not only for this machine's" ON)
option(SHARDWISE_EXAMPLES "Build the examples" OFF)
option(SHARDWISE_PYTHON "Build the Python package" OFF)
option(SHARDWISE_TESTS "Build the tests and the examples" OFF)
option(SHARDWISE_BENCHMARKS "Build the benchmarks" OFF)
option(SHARDWISE_UNITY "Compile the files of a folder together, which is much quicker from cold" ON)
option(SHARDWISE_WERROR "Make warnings errors" OFF)

include(cmake/settings.cmake)
include(third_party/asio.cmake)
include(third_party/highway.cmake)
include(third_party/nlohmann_json.cmake)
include(third_party/sodium.cmake)
include(third_party/xxhash.cmake)
include(third_party/cuda.cmake)
include(third_party/mpi.cmake)
include(third_party/ucx.cmake)

# The layers, as objects, so that the tests can reach inside them.
add_library(shardwise_objects OBJECT)
set_target_properties(shardwise_objects PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(shardwise_objects PUBLIC shardwise_internal asio::asio hwy::hwy
  nlohmann_json::nlohmann_json sodium::sodium xxhash::xxhash Threads::Threads ${CMAKE_DL_LIBS})

add_library(shardwise SHARED)
add_library(shardwise::shardwise ALIAS shardwise)
target_link_libraries(shardwise PRIVATE shardwise_objects)
target_include_directories(shardwise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
if(NOT SKBUILD)  # A wheel has no symbolic links.
  # The ABI only grows, so the soname stays whatever the version.
  set_target_properties(shardwise PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1)
endif()
shardwise_export_only(shardwise api/exports.map)
target_link_options(shardwise PRIVATE LINKER:-z,nodelete)  # It has an exit handler.

if(SHARDWISE_HAS_CUDA)
  shardwise_module(cuda)
  target_link_libraries(shardwise_cuda PRIVATE CUDA::cudart ${CMAKE_DL_LIBS} Threads::Threads)
  if(SHARDWISE_ALL_GPUS)
    target_compile_options(shardwise_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  endif()
  if(NCCL_LIBRARY)  # The module looks there too when it loads NCCL.
    cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
    set_target_properties(shardwise_cuda PROPERTIES
      BUILD_RPATH ${nccl_folder} INSTALL_RPATH ${nccl_folder})
  endif()
endif()

foreach(layer core kernels samplers net comm bootstrap rpc launch sharding checkpoint api)
  add_subdirectory(${layer})
endforeach()
add_subdirectory(cli)
include(cmake/install.cmake)
if(SHARDWISE_PYTHON)
  add_subdirectory(python)
endif()

if(SHARDWISE_EXAMPLES OR SHARDWISE_TESTS)
  add_subdirectory(examples)
endif()
if(SHARDWISE_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(SHARDWISE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
