# xgrammar, the engine of structured output, is compiled from its source package into the program, so nothing of it is
# needed at run time. pip fetches the package from whatever index it is set to use, once.

set(xgrammar_requirements ${PROJECT_SOURCE_DIR}/requirements-grammar.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${xgrammar_requirements})
file(READ ${xgrammar_requirements} xgrammar_pin)
string(REGEX MATCH "\nxgrammar==([^ ]+) --hash=sha256:([0-9a-f]+)" _ "${xgrammar_pin}")
set(xgrammar_release xgrammar-${CMAKE_MATCH_1})
set(xgrammar_hash ${CMAKE_MATCH_2})
set(xgrammar_root ${PROJECT_BINARY_DIR}/${xgrammar_release})

# Sets xgrammar_archive. The checkout's own environment keeps it for all build folders.
function(shoal_fetch_xgrammar)
  set(folder ${PROJECT_BINARY_DIR}/share)
  if(SHOAL_PYTHON STREQUAL "${PROJECT_SOURCE_DIR}/.venv/bin/python")
    set(folder ${PROJECT_SOURCE_DIR}/.venv/share)
  endif()
  find_file(archive ${xgrammar_release}.tar.gz HINTS ${folder} PATH_SUFFIXES share NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
  if(NOT archive)
    set(archive ${folder}/${xgrammar_release}.tar.gz)
    set(download -m pip download --no-deps --no-binary xgrammar -r ${xgrammar_requirements})
    # An isolated build hides pip through PYTHONPATH.
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH ${SHOAL_PYTHON} ${download} --dest ${folder})
  endif()
  if(NOT EXISTS ${archive})
    list(JOIN download " " remedy)
    message(FATAL_ERROR "pip could not fetch ${xgrammar_release}.tar.gz. Run `python ${remedy} --dest FOLDER/share` "
      "where it can, and name FOLDER in CMAKE_PREFIX_PATH here.")
  endif()
  file(SHA256 ${archive} hash)
  if(NOT hash STREQUAL xgrammar_hash)
    message(FATAL_ERROR "${archive} does not have the hash that ${xgrammar_requirements} gives; remove it.")
  endif()
  set(xgrammar_archive ${archive} PARENT_SCOPE)
endfunction()

if(NOT EXISTS ${xgrammar_root}/unpacked)
  shoal_fetch_xgrammar()
  set(wanted cpp include 3rdparty/picojson 3rdparty/dlpack/include LICENSE NOTICE)
  list(TRANSFORM wanted PREPEND ${xgrammar_release}/)
  file(ARCHIVE_EXTRACT INPUT ${xgrammar_archive} DESTINATION ${PROJECT_BINARY_DIR} PATTERNS ${wanted})
  file(TOUCH ${xgrammar_root}/unpacked)
endif()

# Its sources are C++17, and are not Shoal's to warn about.
add_library(xgrammar OBJECT src/shoal/io/grammar/xgrammar.cc)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
target_compile_options(xgrammar PRIVATE -w)
# Unless it optimizes, g++ keeps the unused functions, which call into sources that are left out.
target_compile_options(xgrammar PRIVATE $<$<CXX_COMPILER_ID:GNU>:-O2>)
target_include_directories(xgrammar PRIVATE src include)
target_include_directories(xgrammar SYSTEM PRIVATE ${xgrammar_root}/include ${xgrammar_root}/cpp
  ${xgrammar_root}/3rdparty/picojson ${xgrammar_root}/3rdparty/dlpack/include)
