# What `make install` lays down. Its parts find each other by relative paths, so it can be moved.
include(CMakePackageConfigHelpers)

if(SHARDWISE_COMMAND)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(shardwise_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS shardwise_cli)
endif()

if(NOT SKBUILD)  # The libraries of conda or of a module are found where the build found them.
  set_target_properties(shardwise PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
install(TARGETS shardwise EXPORT shardwise)
install(DIRECTORY include/shardwise TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardwise)
install(EXPORT shardwise NAMESPACE shardwise:: FILE shardwise-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(shardwise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake DESTINATION ${package_dir})

# shardwise.pc gives a program two places to look for the library. The first follows a moved install,
# but leads through the pkgconfig folder. The second serves where that folder is not deployed, and is
# known only when installing.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(installed_libdir @installed_libdir@)
configure_file(cmake/shardwise.pc.in shardwise.pc.in @ONLY)
install(CODE "set(installed_libdir [[${CMAKE_INSTALL_LIBDIR}]])
  set(pc_file [[${PROJECT_BINARY_DIR}/shardwise.pc]])")
install(CODE [[
  cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_PREFIX OUTPUT_VARIABLE absolute_prefix)
  cmake_path(ABSOLUTE_PATH installed_libdir BASE_DIRECTORY "${absolute_prefix}" NORMALIZE)
  string(REGEX REPLACE "[ \"'#\\]" "\\\\\\0" installed_libdir "${installed_libdir}")
  configure_file("${pc_file}.in" "${pc_file}" @ONLY)
]])
install(FILES ${PROJECT_BINARY_DIR}/shardwise.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  install(TARGETS shardwise_static EXPORT shardwise)
  list(JOIN static_libraries " " static_flags)
  configure_file(cmake/shardwise-static.pc.in shardwise-static.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/shardwise-static.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
else()
  set_target_properties(shardwise_static PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
