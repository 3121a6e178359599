# ATen's header costs 14 s a file, so it is compiled once and shared by every target with tensors.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/aten_header.cpp CONTENT "")
add_library(aten_header OBJECT ${PROJECT_BINARY_DIR}/aten_header.cpp)
target_link_libraries(aten_header PRIVATE torch::cpu)
target_precompile_headers(aten_header PRIVATE <ATen/ATen.h>)

# shoal_layer(NAME [TENSORS] PUBLIC ... PRIVATE ...) builds src/shoal/NAME as shoal::NAME.
# Only layers marked TENSORS see LibTorch.
function(shoal_layer name)
  cmake_parse_arguments(layer TENSORS "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/shoal/${name}/*.cpp)
  add_library(shoal_${name} STATIC ${sources} ${PROJECT_BINARY_DIR}/aten_header.cpp)
  add_library(shoal::${name} ALIAS shoal_${name})
  target_include_directories(shoal_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(shoal_${name} PUBLIC ${layer_PUBLIC} PRIVATE ${layer_PRIVATE})
  if(layer_TENSORS)
    target_link_libraries(shoal_${name} PUBLIC torch::cpu)
    target_precompile_headers(shoal_${name} REUSE_FROM aten_header)
  endif()
endfunction()
