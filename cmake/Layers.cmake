# Headers that cost seconds in every file are compiled once: one set for code with tensors, one for the rest.
set(common_headers <algorithm> <filesystem> <functional> <map> <optional> <span> <sstream> <nlohmann/json.hpp>)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/headers.cpp CONTENT "")
foreach(set plain_headers tensor_headers)
  add_library(${set} OBJECT ${PROJECT_BINARY_DIR}/headers.cpp)
  target_link_libraries(${set} PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
  target_precompile_headers(${set} PRIVATE ${common_headers})
endforeach()
target_link_libraries(tensor_headers PRIVATE torch::cpu)
target_precompile_headers(tensor_headers PRIVATE <ATen/ATen.h>)

# shoal_layer(NAME [TENSORS] PUBLIC ... PRIVATE ...) builds src/shoal/NAME as shoal::NAME.
# Only layers marked TENSORS see LibTorch.
function(shoal_layer name)
  cmake_parse_arguments(layer TENSORS "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/shoal/${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/module/[^/]*$") # Loaded at run time, and so built apart.
  list(FILTER sources EXCLUDE REGEX /shoal/kernels/sycl/) # GpuKernels.cmake has its compiler.
  add_library(shoal_${name} STATIC ${sources})
  add_library(shoal::${name} ALIAS shoal_${name})
  target_include_directories(shoal_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(shoal_${name} PUBLIC ${layer_PUBLIC} PRIVATE ${layer_PRIVATE})
  if(layer_TENSORS)
    target_link_libraries(shoal_${name} PUBLIC torch::cpu)
    target_precompile_headers(shoal_${name} REUSE_FROM tensor_headers)
  else()
    target_precompile_headers(shoal_${name} REUSE_FROM plain_headers)
  endif()
endfunction()

# shoal_program(NAME LAYER SOURCE...) builds a program on top of a layer.
function(shoal_program name layer)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE shoal::${layer})
  get_target_property(headers shoal_${layer} PRECOMPILE_HEADERS_REUSE_FROM)
  target_precompile_headers(${name} REUSE_FROM ${headers})
endfunction()
