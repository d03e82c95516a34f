# What `make install` lays down. Every path in it is relative, so an install can be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardwise)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set_target_properties(shardwise_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})

install(TARGETS shardwise EXPORT shardwise)
install(TARGETS shardwise_cli)
install(DIRECTORY include/shardwise TYPE INCLUDE)

install(EXPORT shardwise NAMESPACE shardwise:: FILE shardwise-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(shardwise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake DESTINATION ${package_dir})

configure_file(cmake/shardwise.pc.in shardwise.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shardwise.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
