# shoal._native, from python/native. pybind11 comes with torch. It lies beside bin/ and lib/, here and in a wheel.

function(shoal_ask_python variable expression)
  execute_process(COMMAND ${SHOAL_PYTHON} -c "import sysconfig, importlib.metadata; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()

shoal_ask_python(python_include "sysconfig.get_path('include')")
shoal_ask_python(torch_version "importlib.metadata.version('torch')")
if(NOT EXISTS ${python_include}/Python.h)
  message(FATAL_ERROR "${python_include} has no Python.h. Install Python's headers (python3-dev on Debian).")
endif()

file(GLOB sources CONFIGURE_DEPENDS python/native/*.cpp)
add_library(shoal_native MODULE ${sources})
shoal_compile_as_one_unit(shoal_native)
set_target_properties(shoal_native PROPERTIES
  OUTPUT_NAME _native PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(shoal_native PRIVATE python)
target_include_directories(shoal_native SYSTEM PRIVATE ${python_include})
target_link_libraries(shoal_native PRIVATE shoal::inference shoal::interop shoal::trainer ${torch_root}/lib/libtorch_python.so)
target_link_options(shoal_native PRIVATE LINKER:--exclude-libs,ALL)
target_precompile_headers(shoal_native REUSE_FROM tensor_headers)

# Python reads it first, since under another torch the module may not even load.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/torch-version.txt CONTENT "${torch_version}\n")

# The checkout's package uses the usual build.
if(PROJECT_BINARY_DIR STREQUAL "${PROJECT_SOURCE_DIR}/build")
  file(CREATE_LINK ../../build/_native.so ${PROJECT_SOURCE_DIR}/python/shoal/_native.so SYMBOLIC)
endif()
