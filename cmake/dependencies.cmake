# Helpers with which the files of third_party/ find libraries and report the ones that are missing.

# An active conda environment is searched. It comes first if the compiler is its own, since that
# compiler does not mix with the system's headers.
if(PROJECT_IS_TOP_LEVEL AND DEFINED ENV{CONDA_PREFIX})
  set(conda "$ENV{CONDA_PREFIX}")
  cmake_path(IS_PREFIX conda "${CMAKE_CXX_COMPILER}" has_compiler)
  if(has_compiler)
    list(APPEND CMAKE_PREFIX_PATH "${conda}")
  else()
    list(APPEND CMAKE_SYSTEM_PREFIX_PATH "${conda}")
  endif()
endif()
# Environment modules often set only the compiler's own search paths.
string(REPLACE ":" ";" module_folders "$ENV{CPATH}:$ENV{CPLUS_INCLUDE_PATH}:$ENV{LIBRARY_PATH}")
list(FILTER module_folders INCLUDE REGEX "^/")
list(TRANSFORM module_folders REPLACE "/(include|lib|lib64)/?$" "")
list(APPEND CMAKE_PREFIX_PATH ${module_folders})
find_package(PkgConfig QUIET)

# shardwise_links(RESULT HEADER STATEMENTS TARGET) tells whether this compiler can build a program
# that includes the header, runs the statements and links the target.
function(shardwise_links result header statements target)
  try_compile(links SOURCE_FROM_CONTENT check.cpp
    "#include <mutex>\n#include <${header}>\nint main() { ${statements}; }"
    LINK_LIBRARIES ${target} NO_CACHE)
  set(${result} ${links} PARENT_SCOPE)
endfunction()

# shardwise_find(NAME HEADER FILE [LIBRARIES NAME...] [PKG_CONFIG PACKAGE] [CHECK STATEMENTS])
# looks for a library that has no CMake package. It sets NAME_FOUND, and NAME_LIBRARIES to its files.
# If it is found and the statements build, the library is the target third_party::NAME.
function(shardwise_find name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;PKG_CONFIG;CHECK" LIBRARIES)
  set(${name}_FOUND FALSE PARENT_SCOPE)
  if(PKG_CONFIG_FOUND AND arg_PKG_CONFIG)
    pkg_check_modules(pc_${name} QUIET ${arg_PKG_CONFIG})
  endif()
  string(TOUPPER ${name} upper)
  find_path(${upper}_INCLUDE_DIR ${arg_HEADER} HINTS ${pc_${name}_INCLUDE_DIRS} PATH_SUFFIXES ${name})
  if(NOT ${upper}_INCLUDE_DIR)
    return()
  endif()
  set(files "")
  foreach(library IN LISTS arg_LIBRARIES)
    string(TOUPPER ${library}_LIBRARY variable)
    find_library(${variable} ${library} HINTS ${pc_${name}_LIBRARY_DIRS})
    if(NOT ${variable})
      return()
    endif()
    list(APPEND files ${${variable}})
  endforeach()

  add_library(third_party::${name} INTERFACE IMPORTED)
  target_include_directories(third_party::${name} INTERFACE ${${upper}_INCLUDE_DIR})
  target_link_libraries(third_party::${name} INTERFACE ${files})
  set(links TRUE)
  if(arg_CHECK)
    shardwise_links(links ${arg_HEADER} "${arg_CHECK}" third_party::${name})
  endif()
  set(${name}_FOUND ${links} PARENT_SCOPE)
  set(${name}_LIBRARIES ${files} PARENT_SCOPE)
endfunction()

# shardwise_require(FOUND DESCRIPTION DEBIAN_PACKAGE CONDA_PACKAGE) notes a library that the build
# needs, unless the variable FOUND is true.
function(shardwise_require found description debian conda)
  if(NOT ${found})
    set_property(GLOBAL APPEND_STRING PROPERTY shardwise_missing "    ${description}\n")
    set_property(GLOBAL APPEND_STRING PROPERTY shardwise_missing_debian " ${debian}")
    set_property(GLOBAL APPEND_STRING PROPERTY shardwise_missing_conda " ${conda}")
  endif()
endfunction()

# Stops with one message for all the libraries that are missing.
function(shardwise_check_requirements)
  get_property(missing GLOBAL PROPERTY shardwise_missing)
  get_property(debian GLOBAL PROPERTY shardwise_missing_debian)
  get_property(conda GLOBAL PROPERTY shardwise_missing_conda)
  if(missing)
    message(FATAL_ERROR "Shardwise needs these, and found none that this compiler can use:\n${missing}"
      "On Debian or Ubuntu, install them with\n    sudo apt-get install${debian}\n"
      "Without root, install them into the active conda environment with\n"
      "    conda install -c conda-forge${conda}\n"
      "If they are installed elsewhere, add their prefixes to CMAKE_PREFIX_PATH.")
  endif()
endfunction()

# shardwise_do_without(OPTION REASON) goes on without an optional part if SHARDWISE_OPTION is AUTO,
# and stops if it is ON.
function(shardwise_do_without option reason)
  if(NOT SHARDWISE_${option} STREQUAL AUTO)
    message(FATAL_ERROR "SHARDWISE_${option} is on, but ${reason}")
  endif()
  message(STATUS "Building without ${option}: ${reason}")
endfunction()
