# The GPU kernels, wherever their compilers are found. They are built only for a target that needs them. Each
# compiler is run as a plain command, so one that does not suit this machine cannot stop a build for the CPU.

set(gpu_kernel_flags -std=c++20 -O3 -DNDEBUG -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
set(gpu_host_flags -fPIC -Wall -Wextra -Wno-missing-field-initializers)

# shoal_cuda_object(OBJECT FLAG...). One PTX serves both sets of machine code, and later GPUs compile it at load.
# Nothing is fused unasked, so an update gives the CPU's bits.
function(shoal_cuda_object object)
  set(source ${PROJECT_SOURCE_DIR}/src/shoal/backend/kernels/cuda/kernels.cu)
  list(JOIN gpu_host_flags , host_flags)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMENT "Compiling the CUDA kernels"
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${gpu_kernel_flags} -Xcompiler ${host_flags} ${ARGN}
      --expt-relaxed-constexpr --fmad=false --gpu-architecture=compute_80 --gpu-code=sm_80,sm_90,compute_80
      -MD -MF ${object}.d -c ${source} -o ${object})
endfunction()

find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  shoal_cuda_object(${PROJECT_BINARY_DIR}/cuda_kernels.o)
  add_library(shoal_kernels_cuda STATIC EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/cuda_kernels.o)
  set_target_properties(shoal_kernels_cuda PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(shoal_kernels_cuda INTERFACE CUDA::cudart)

  # For CI: any warning is an error, and so is a value that does not stay in registers.
  shoal_cuda_object(${PROJECT_BINARY_DIR}/cuda_kernels_checked.o
    -Werror all-warnings -Xptxas --warn-on-spills,--warn-on-local-memory-usage)
  add_custom_target(check_cuda_kernels DEPENDS ${PROJECT_BINARY_DIR}/cuda_kernels_checked.o)
endif()

# shoal_sycl_library(NAME SOURCE LIBRARY...) makes lib/libNAME.so, which any compiler can link as NAME. The
# target NAME_file builds it. Each kernel is an image of its own, so only one of them needs a device with fp64.
function(shoal_sycl_library name source)
  set(folder ${PROJECT_BINARY_DIR}/lib)
  set(library ${folder}/lib${name}.so)
  list(TRANSFORM ARGN PREPEND -l OUTPUT_VARIABLE links)
  list(TRANSFORM ARGN APPEND _file OUTPUT_VARIABLE needed)
  cmake_path(GET SHOAL_ICPX PARENT_PATH tools)
  set(icpx ${SHOAL_ICPX} -fsycl -fp-model=precise -ffp-contract=off -Wno-overriding-option
    -fsycl-device-code-split=per_kernel)
  add_custom_command(OUTPUT ${library} DEPENDS ${source} ${needed} DEPFILE ${library}.d VERBATIM
    COMMENT "Compiling ${name} with icpx"
    COMMAND ${icpx} ${gpu_kernel_flags} ${gpu_host_flags} -MD -MF ${library}.d -MT ${library}
      -c ${source} -o ${library}.o
    COMMAND ${icpx} -shared ${library}.o -o ${library} -L${folder} ${links}
      -Wl,-soname,lib${name}.so,-rpath,${folder}:${tools}/../lib)
  add_custom_target(${name}_file DEPENDS ${library})
  add_library(${name} SHARED IMPORTED GLOBAL)
  set_target_properties(${name} PROPERTIES IMPORTED_LOCATION ${library})
  add_dependencies(${name} ${name}_file)
endfunction()

find_program(SHOAL_ICPX icpx DOC "Intel's SYCL compiler")
if(SHOAL_ICPX)
  shoal_sycl_library(shoal_kernels_sycl ${PROJECT_SOURCE_DIR}/src/shoal/backend/kernels/sycl/kernels.cpp)
endif()
