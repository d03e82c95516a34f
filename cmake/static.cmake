# libshardwise.a. It has the shared library's objects, so it costs no more compiling.
add_library(shardwise_static STATIC $<TARGET_OBJECTS:shardwise_objects>)
add_library(shardwise::static ALIAS shardwise_static)
set_target_properties(shardwise_static PROPERTIES
  OUTPUT_NAME shardwise EXPORT_NAME static LINKER_LANGUAGE CXX
  ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_include_directories(shardwise_static PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# What a program must link with it. These are plain flags, so that an install needs no CMake package
# of theirs, and they name the C++ library, so that the program may be linked as C.
get_target_property(hwy_library hwy::hwy LOCATION)
set(static_folders ${hwy_library} ${sodium_LIBRARIES} ${xxhash_LIBRARIES})
list(TRANSFORM static_folders REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES static_folders)
list(REMOVE_ITEM static_folders ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
set(static_libraries ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER static_libraries INCLUDE REGEX "c\\+\\+")
list(PREPEND static_libraries hwy sodium xxhash)
list(APPEND static_libraries m pthread ${CMAKE_DL_LIBS})
list(TRANSFORM static_libraries PREPEND -l)
foreach(folder IN LISTS static_folders)
  list(PREPEND static_libraries -L${folder} -Wl,-rpath,${folder})
endforeach()
target_link_libraries(shardwise_static INTERFACE ${static_libraries})
