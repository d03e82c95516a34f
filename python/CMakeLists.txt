set(package ${CMAKE_CURRENT_BINARY_DIR}/shardwise)
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS
  binding/arrays.cpp binding/callbacks.cpp binding/calls.cpp binding/checkpoint.cpp
  binding/collectives.cpp binding/comm.cpp binding/engine.cpp binding/insight.cpp
  binding/kernels.cpp binding/messages.cpp binding/module.cpp binding/optimizers.cpp
  binding/param.cpp binding/passes.cpp binding/rpc.cpp binding/sampler.cpp binding/saving.cpp
  binding/state.cpp binding/steps.cpp)
target_link_libraries(_core PRIVATE shardwise)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})

# With these links, this build folder on PYTHONPATH is the package.
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  *.py shardwise/*.py shardwise/py.typed shardwise/_identity shardwise/_lightning shardwise/torch)
file(MAKE_DIRECTORY ${package})
file(GLOB old_links ${package}/*.py)
foreach(link IN LISTS old_links) # That of a source which has been moved would dangle.
  if(IS_SYMLINK ${link} AND NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${entry} ${CMAKE_CURRENT_BINARY_DIR}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
nanobind_add_stub(core_stub MODULE shardwise._core OUTPUT ${package}/_core.pyi
  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS _core)

if(NOT SKBUILD)
  return()
endif()
# In a wheel the package is the prefix of an ordinary install, with the libraries that ours needs.
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
set_target_properties(shardwise PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS _core LIBRARY DESTINATION .)
install(FILES ${package}/_core.pyi DESTINATION .)
install(CODE "set(folder \${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_LIBDIR})")
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES $<TARGET_FILE:shardwise> RESOLVED_DEPENDENCIES_VAR needed
    PRE_INCLUDE_REGEXES "^lib(hwy|sodium|xxhash)" PRE_EXCLUDE_REGEXES ".")
  foreach(library IN LISTS needed)
    cmake_path(GET library FILENAME name)
    file(COPY_FILE ${library} ${folder}/${name})
  endforeach()
]])
