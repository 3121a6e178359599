# Each vendor's glue is a module, lib/libshoal_NAME.so, so that the program itself needs no GPU library.
# Where one cannot be built, lib/libshoal_NAME.missing says why.

file(GLOB sources CONFIGURE_DEPENDS src/shoal/backend/vendors/common/*.cpp)
add_library(shoal_vendors STATIC ${sources})
add_library(shoal::vendors ALIAS shoal_vendors)
shoal_compile_as_one_unit(shoal_vendors)
target_link_libraries(shoal_vendors PUBLIC shoal::comm)
target_precompile_headers(shoal_vendors REUSE_FROM tensor_headers)

set(module_folder ${PROJECT_BINARY_DIR}/lib)

function(shoal_no_module name reason)
  message(STATUS "No support for ${name}: ${reason}")
  file(WRITE ${module_folder}/libshoal_${name}.missing "${reason}\n")
  file(REMOVE ${module_folder}/libshoal_${name}.so)
endfunction()

# shoal_module(NAME KERNELS) builds src/shoal/backend/vendors/NAME, along with the program.
function(shoal_module name kernels)
  message(STATUS "Building support for ${name}")
  file(REMOVE ${module_folder}/libshoal_${name}.missing)
  file(GLOB sources CONFIGURE_DEPENDS src/shoal/backend/vendors/${name}/*.cpp)
  add_library(shoal_${name} MODULE ${sources})
  set_target_properties(shoal_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${module_folder})
  target_link_libraries(shoal_${name} PRIVATE shoal::vendors ${kernels}
    ${torch_root}/lib/libtorch_${name}.so ${torch_root}/lib/libc10_${name}.so)
  # torch's library registers its operators as it loads, so it is needed even if nothing calls it.
  target_link_options(shoal_${name} PRIVATE LINKER:--exclude-libs,ALL,--no-as-needed)
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize) # Their runtime is in the program.
    target_link_options(shoal_${name} PRIVATE LINKER:--no-undefined)
  endif()
  add_dependencies(shoal shoal_${name})
  add_dependencies(shoal_library shoal_${name})
endfunction()

function(shoal_cuda_module)
  if(NOT EXISTS ${torch_root}/lib/libtorch_cuda.so)
    shoal_no_module(cuda "the torch of ${SHOAL_PYTHON} is not a CUDA build; install one, and build again")
    return()
  endif()
  file(READ ${torch_root}/version.py versions)
  string(REGEX MATCH "\ncuda[^=]*= '([0-9]+)" _ "${versions}")
  set(wanted ${CMAKE_MATCH_1})
  set(remedy "put the nvcc of a CUDA ${wanted} toolkit on the PATH, remove the build folder, and build again")
  if(NOT TARGET shoal_kernels_cuda)
    shoal_no_module(cuda "no CUDA compiler was found; ${remedy}")
    return()
  endif()
  if(NOT CUDAToolkit_VERSION_MAJOR EQUAL wanted)
    shoal_no_module(cuda "torch is for CUDA ${wanted}, but the toolkit is ${CUDAToolkit_VERSION}; ${remedy}")
    return()
  endif()

  # The size of torch's NCCL classes depends on nccl.h, so the one that came with torch goes first. The wheels
  # have the headers of cuBLAS and its like, which a toolkit may lack, but only a part of the runtime's.
  cmake_path(GET torch_root PARENT_PATH packages)
  find_path(nccl_include nccl.h HINTS ${packages}/nvidia/nccl/include NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH NO_CACHE)
  if(NOT nccl_include)
    shoal_no_module(cuda "nccl.h was not found; install the nvidia-nccl package that torch requires")
    return()
  endif()
  file(GLOB wheel_includes ${packages}/nvidia/*/include)
  shoal_module(cuda shoal_kernels_cuda)
  target_include_directories(shoal_cuda SYSTEM PRIVATE ${nccl_include} ${CUDAToolkit_INCLUDE_DIRS} ${wheel_includes})
  target_compile_definitions(shoal_cuda PRIVATE USE_C10D_NCCL USE_NCCL)
  target_link_libraries(shoal_cuda PRIVATE CUDA::cudart)
endfunction()

function(shoal_xpu_module)
  if(NOT EXISTS ${torch_root}/lib/libtorch_xpu.so)
    shoal_no_module(xpu "the torch of ${SHOAL_PYTHON} is not an XPU build; install one, and build again")
  elseif(NOT TARGET shoal_kernels_sycl)
    shoal_no_module(xpu "no SYCL compiler was found; put oneAPI's icpx on the PATH, remove the build folder, and build again")
  else()
    shoal_module(xpu shoal_kernels_sycl)
    cmake_path(GET SHOAL_ICPX PARENT_PATH tools)
    target_include_directories(shoal_xpu SYSTEM PRIVATE ${tools}/../include ${tools}/../include/sycl)
    target_compile_definitions(shoal_xpu PRIVATE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING) # It has no kernels.
    target_link_libraries(shoal_xpu PRIVATE ${tools}/../lib/libsycl.so)
  endif()
endfunction()

# Another torch may be installed in the same place.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)
shoal_cuda_module()
shoal_xpu_module()
