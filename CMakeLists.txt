cmake_minimum_required(VERSION 3.25)
project(Shoal VERSION 0.1.0 LANGUAGES CXX)

option(SHOAL_DEVELOPER "Build the tests and benchmarks" ON)
option(SHOAL_UNITY_BUILD "Compile each folder as one unit. OFF makes a full build slower, and an edit quicker" ON)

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

# One library for each layer, lowest first. docs/architecture.md gives the order.
shoal_layer(core PUBLIC nlohmann_json::nlohmann_json Threads::Threads PRIVATE ICU::uc torch::openmp ${CMAKE_DL_LIBS})
shoal_layer(backend/kernels PUBLIC shoal::core PRIVATE hwy::hwy)
shoal_layer(backend/accelerator TENSORS PUBLIC shoal::core shoal::kernels)
shoal_layer(backend/comm TENSORS PUBLIC shoal::accelerator)
shoal_layer(backend/ops TENSORS PUBLIC shoal::accelerator shoal::kernels)
shoal_layer(io/swap PUBLIC shoal::core)
shoal_layer(io/config PUBLIC shoal::core)
shoal_layer(io/text PUBLIC shoal::core PRIVATE ICU::uc PkgConfig::oniguruma PkgConfig::utf8proc)
shoal_layer(io/hub PUBLIC shoal::core PRIVATE CURL::libcurl OpenSSL::Crypto)
shoal_layer(io/data PUBLIC shoal::text)
shoal_layer(io/checkpoint TENSORS PUBLIC shoal::comm shoal::hub PRIVATE PkgConfig::xxhash)
shoal_layer(parallel/tensor_parallel PUBLIC shoal::config PRIVATE shoal::text)
shoal_layer(nn TENSORS PUBLIC shoal::ops shoal::comm shoal::hub shoal::tensor_parallel PRIVATE shoal::text)
shoal_layer(models TENSORS PUBLIC shoal::nn shoal::checkpoint PRIVATE shoal::text)
shoal_layer(inference TENSORS PUBLIC shoal::models shoal::data)
shoal_layer(training/optim TENSORS PUBLIC shoal::ops shoal::config)
shoal_layer(training/zero TENSORS PUBLIC shoal::comm shoal::optim shoal::swap)
shoal_layer(training/deepspeed TENSORS PUBLIC shoal::optim)
shoal_layer(training/engine TENSORS PUBLIC shoal::zero shoal::checkpoint shoal::deepspeed)
shoal_layer(training/memory TENSORS PUBLIC shoal::models shoal::zero)
shoal_layer(training/trainer TENSORS PUBLIC shoal::engine shoal::memory shoal::data)
shoal_layer(frontends/serve PUBLIC shoal::inference)
shoal_layer(frontends/launch PUBLIC shoal::core PRIVATE PkgConfig::hwloc)

# The kernels hold vectors in arrays, which SVE's sizeless ones forbid; the other two would add nothing.
set(unused_instruction_sets "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3|HWY_AVX3_DL)")
target_compile_definitions(shoal_kernels PRIVATE ${unused_instruction_sets})

# Without Boost, the files that need it are left out, and `shoal serve` says what to install.
if(boost_headers)
  target_include_directories(shoal_serve SYSTEM PRIVATE ${boost_headers})
else()
  set_source_files_properties(src/shoal/frontends/serve/http.cpp src/shoal/frontends/serve/connection.cpp
    PROPERTIES HEADER_FILE_ONLY ON)
endif()
set_source_files_properties(src/shoal/frontends/cli/serve.cpp PROPERTIES
  COMPILE_DEFINITIONS SHOAL_HAS_BOOST=$<IF:$<BOOL:${boost_headers}>,true,false>)

# Programs load it when a job spans hosts.
if(mpi_FOUND)
  add_library(shoal_mpi MODULE src/shoal/backend/comm/remote/module/mpi.cpp)
  target_include_directories(shoal_mpi PRIVATE src include)
  target_link_libraries(shoal_mpi PRIVATE PkgConfig::mpi)
  set_target_properties(shoal_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  add_dependencies(shoal_comm shoal_mpi)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS src/shoal/frontends/cli/*.cpp)
shoal_program(shoal trainer ${cli_sources})
target_link_libraries(shoal PRIVATE shoal::serve shoal::launch CLI11::CLI11)
target_compile_definitions(shoal PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")

# The C++ library, libshoal.so. The layers under it are not exported.
file(GLOB library_sources CONFIGURE_DEPENDS src/shoal/frontends/library/*.cpp)
add_library(shoal_library SHARED ${library_sources})
add_library(Shoal::shoal ALIAS shoal_library)
shoal_compile_by_folder(shoal_library)
set_target_properties(shoal_library PROPERTIES
  OUTPUT_NAME shoal SOVERSION ${PROJECT_VERSION} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_include_directories(shoal_library PUBLIC include)
target_link_libraries(shoal_library PUBLIC torch::cpu PRIVATE shoal::engine shoal::inference)
target_link_options(shoal_library PRIVATE LINKER:--exclude-libs,ALL)
target_precompile_headers(shoal_library REUSE_FROM tensor_headers)

include(cmake/Vendors.cmake)
include(cmake/PythonModule.cmake)
include(cmake/Install.cmake)

if(SHOAL_DEVELOPER)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples/cpp EXCLUDE_FROM_ALL) # For clang-tidy. A test builds them against an installation.
  shoal_program(bench_limits kernels bench/native/limits.cpp)
  target_include_directories(bench_limits PRIVATE bench)
  target_link_libraries(bench_limits PRIVATE hwy::hwy)
  target_compile_definitions(bench_limits PRIVATE ${unused_instruction_sets})
  shoal_program(bench_optimizer trainer bench/native/optimizer.cpp)
  shoal_program(bench_perplexity inference bench/native/perplexity.cpp)
  shoal_program(bench_collectives comm bench/native/collectives.cpp)
  target_link_libraries(bench_collectives PRIVATE shoal::launch)
  if(mpi_FOUND)
    add_executable(bench_open_mpi bench/native/open_mpi.cpp)
    target_link_libraries(bench_open_mpi PRIVATE PkgConfig::mpi)
  endif()
endif()
