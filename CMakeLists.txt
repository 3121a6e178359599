cmake_minimum_required(VERSION 3.25)
project(Shoal VERSION 0.1.0 LANGUAGES CXX)

option(SHOAL_DEVELOPER "Build the tests and benchmarks" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)
include(cmake/GpuKernels.cmake)

# One library per folder of src/shoal, lowest first. docs/architecture.md gives the rows.
shoal_layer(base PUBLIC nlohmann_json::nlohmann_json Threads::Threads PRIVATE torch::openmp ${CMAKE_DL_LIBS})
shoal_layer(layout PUBLIC shoal::base)
shoal_layer(swap PUBLIC shoal::base)
shoal_layer(kernels PUBLIC shoal::base PRIVATE hwy::hwy)
shoal_layer(config PUBLIC shoal::base)
shoal_layer(text PUBLIC shoal::base PRIVATE PkgConfig::oniguruma PkgConfig::utf8proc)
shoal_layer(hub PUBLIC shoal::base PRIVATE CURL::libcurl)
shoal_layer(accelerator TENSORS PUBLIC shoal::base shoal::kernels)
shoal_layer(data PUBLIC shoal::text)
shoal_layer(tensor_parallel PUBLIC shoal::layout shoal::config PRIVATE shoal::text)
shoal_layer(comm TENSORS PUBLIC shoal::accelerator)
shoal_layer(ops TENSORS PUBLIC shoal::accelerator shoal::layout shoal::kernels)
shoal_layer(optim TENSORS PUBLIC shoal::ops shoal::config)
shoal_layer(zero TENSORS PUBLIC shoal::comm shoal::optim shoal::swap)
shoal_layer(checkpoint TENSORS PUBLIC shoal::zero shoal::hub PRIVATE PkgConfig::xxhash)
shoal_layer(model TENSORS PUBLIC shoal::checkpoint shoal::tensor_parallel)
shoal_layer(train TENSORS PUBLIC shoal::model shoal::data)
shoal_layer(infer TENSORS PUBLIC shoal::model shoal::data)
shoal_layer(serve PUBLIC shoal::infer)
shoal_layer(launch PUBLIC shoal::base PRIVATE PkgConfig::hwloc)

# The kernels hold vectors in arrays, which SVE's sizeless ones forbid; the other two would add nothing.
target_compile_definitions(shoal_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3|HWY_AVX3_DL)")

# Without Boost, the one file that needs it is left out, and `shoal serve` says what to install.
if(boost_headers)
  target_include_directories(shoal_serve SYSTEM PRIVATE ${boost_headers})
else()
  set_source_files_properties(src/shoal/serve/http.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
set_source_files_properties(src/shoal/cli/serve.cpp PROPERTIES
  COMPILE_DEFINITIONS SHOAL_HAS_BOOST=$<IF:$<BOOL:${boost_headers}>,true,false>)

# Programs load it when a job spans hosts.
if(mpi_FOUND)
  add_library(shoal_mpi MODULE src/shoal/comm/remote/module/mpi.cpp)
  target_include_directories(shoal_mpi PRIVATE src)
  target_link_libraries(shoal_mpi PRIVATE PkgConfig::mpi)
  set_target_properties(shoal_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  add_dependencies(shoal_comm shoal_mpi)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS src/shoal/cli/*.cpp)
shoal_program(shoal train ${cli_sources})
target_link_libraries(shoal PRIVATE shoal::serve shoal::launch CLI11::CLI11)
target_compile_definitions(shoal PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")

include(cmake/Vendors.cmake)
include(cmake/PythonModule.cmake)
if(SKBUILD)
  include(cmake/Wheel.cmake)
endif()

if(SHOAL_DEVELOPER)
  enable_testing()
  add_subdirectory(tests)
  shoal_program(bench_optimizer model bench/native/optimizer.cpp)
  shoal_program(bench_perplexity model bench/native/perplexity.cpp)
  shoal_program(bench_collectives comm bench/native/collectives.cpp)
  target_link_libraries(bench_collectives PRIVATE shoal::launch)
  if(mpi_FOUND)
    add_executable(bench_open_mpi bench/native/open_mpi.cpp)
    target_link_libraries(bench_open_mpi PRIVATE PkgConfig::mpi)
  endif()
endif()
