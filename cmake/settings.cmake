# Compiler settings, and helpers for the layers' own CMake files.
include(GNUInstallDirs)
find_package(Threads REQUIRED)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Inside another project the library is optimized whatever that one's build type, since unoptimized
# kernels are many times slower.
option(SHARDWISE_ALWAYS_OPTIMIZE "As a subproject, optimize in every build type" ON)
if(NOT PROJECT_IS_TOP_LEVEL AND SHARDWISE_ALWAYS_OPTIMIZE)
  add_compile_options("$<$<NOT:$<CONFIG:Release,RelWithDebInfo,MinSizeRel>>:-O3;-DNDEBUG>")
endif()
if(NOT CMAKE_AR)  # conda's compilers come with gcc-ar, and with no plain ar.
  set(CMAKE_AR ${CMAKE_CXX_COMPILER_AR})
endif()
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_UNITY_BUILD ${SHARDWISE_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# A module is looked for beside the binary that holds the library's code, which may be a test.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(SHARDWISE_UNITY)  # GCC takes a source that is compiled with others for a header.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SHARDWISE_WERROR})

# For code that includes the layers' headers. No fused multiply-adds: see kernels/element_math.inl.
add_library(shardwise_internal INTERFACE)
target_include_directories(shardwise_internal INTERFACE
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(shardwise_internal INTERFACE SHARDWISE_VERSION="${PROJECT_VERSION}")
target_compile_options(shardwise_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wshadow>"
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)

function(shardwise_export_only target map)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/${map} LINKER:-z,defs)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/${map})
endfunction()

# shardwise_module(NAME FILE...) is a target shardwise_NAME, which the library loads on first use.
function(shardwise_module name)
  add_library(shardwise_${name} MODULE ${ARGN})
  set_target_properties(shardwise_${name} PROPERTIES
    OUTPUT_NAME shardwise-${name}-${PROJECT_VERSION} INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(shardwise_${name} PRIVATE shardwise_internal)
  shardwise_export_only(shardwise_${name} core/module.map)
  add_dependencies(shardwise shardwise_${name})
  install(TARGETS shardwise_${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endfunction()

# shardwise_sources([TOGETHER] FILE... [CUDA FILE...]) adds files to the library and to its CUDA module.
# A unity build compiles the files of each subfolder as one or, with TOGETHER, all of them.
function(shardwise_sources)
  cmake_parse_arguments(PARSE_ARGV 0 arg TOGETHER "" CUDA)
  target_sources(shardwise_objects PRIVATE ${arg_UNPARSED_ARGUMENTS})
  foreach(file IN LISTS arg_UNPARSED_ARGUMENTS)
    cmake_path(GET file PARENT_PATH folder)
    cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME layer)
    if(arg_TOGETHER)
      set(folder "")
    endif()
    set_source_files_properties(${file} TARGET_DIRECTORY shardwise_objects
      PROPERTIES UNITY_GROUP ${layer}_${folder})
  endforeach()
  if(SHARDWISE_HAS_CUDA AND arg_CUDA)
    target_sources(shardwise_cuda PRIVATE ${arg_CUDA})
  endif()
endfunction()

# Compiles a target's .cu files as one, which CMake 3.25 does not do in a unity build. nvcc otherwise
# spends most of its time on the same headers, for each file and each GPU. The last file includes the
# others, since ccache would not share a generated one between build folders.
function(shardwise_join_cuda_files target)
  get_target_property(files ${target} SOURCES)
  list(FILTER files INCLUDE REGEX "\\.cu$")
  list(POP_BACK files last)
  set_source_files_properties(${files} PROPERTIES HEADER_FILE_ONLY ON)
  list(TRANSFORM files PREPEND "-include;")
  set_source_files_properties(${last} PROPERTIES COMPILE_OPTIONS "${files}")
endfunction()
