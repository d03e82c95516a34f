if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
find_package(GTest REQUIRED)
find_library(GPUSIM_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)

# The tests are built like any CUDA program, against the real libraries.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_STANDARD 17)
# Device code is optimised regardless. The host code is not worth the compile time.
string(TOUPPER "${CMAKE_BUILD_TYPE}" config)
set(CMAKE_CUDA_FLAGS_${config} "-Xcompiler=-Wall,-Wextra")
set(CMAKE_CXX_FLAGS_${config} "-Wall -Wextra")

# Shaped like a shipped library: real architectures beside the PTX, loaded with dlopen.
add_library(gpusim_test_plugin MODULE plugin.cu)
set_target_properties(gpusim_test_plugin PROPERTIES
  CUDA_ARCHITECTURES "80;90-real" CUDA_VISIBILITY_PRESET default)
target_compile_options(gpusim_test_plugin PRIVATE --default-stream=per-thread -lineinfo)

add_executable(gpusim_tests
  arithmetic_test.cu
  cub_test.cu
  execution_test.cu
  kernel_checks_test.cu
  nccl_test.cpp
  runtime_test.cu
  stream_checks_test.cu)
set_target_properties(gpusim_tests PROPERTIES CUDA_ARCHITECTURES 90-virtual)
target_include_directories(gpusim_tests SYSTEM PRIVATE ${GPUSIM_NCCL_INCLUDE_DIR})
target_compile_definitions(gpusim_tests PRIVATE PLUGIN_PATH="$<TARGET_FILE:gpusim_test_plugin>")
target_link_libraries(gpusim_tests PRIVATE
  GTest::gtest_main CUDA::cudart ${GPUSIM_NCCL_LIBRARY} ${CMAKE_DL_LIBS})
# Makes the path to the real libraries a DT_RPATH, the hardest case for gpusim-run.
target_link_options(gpusim_tests PRIVATE LINKER:--disable-new-dtags)
add_dependencies(gpusim_tests gpusim_test_plugin gpusim_cudart gpusim_nccl)

add_test(NAME gpusim COMMAND gpusim::run $<TARGET_FILE:gpusim_tests>)
# Some tests have kernels that wait for each other, which must be loaded beforehand on a GPU too.
set_tests_properties(gpusim PROPERTIES TIMEOUT 300 ENVIRONMENT CUDA_MODULE_LOADING=EAGER)
