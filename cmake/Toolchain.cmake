# Compiler settings that every target shares.

# Without contraction, a*b+c rounds the same way on every compiler and instruction set.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)

# It suspects any function that takes a temporary and returns a reference.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-dangling-reference>)

# It takes the files of a unity build for headers.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Programs get it too, since a precompiled header is accepted only under the flags that made it.
add_compile_options(-fPIC)

find_program(CCACHE ccache)
if(CCACHE)
  # Without depend mode, each miss also preprocesses all of ATen, which costs more than most files do.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
  if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)
    add_compile_options(-fsanitize=fuzzer-no-link) # What guides the fuzzer.
    # The runtime is shared, since Python must preload it and its children inherit that.
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
      OUTPUT_VARIABLE sanitizer_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
    cmake_path(GET sanitizer_runtime PARENT_PATH sanitizer_folder)
    add_link_options(-shared-libsan LINKER:-rpath,${sanitizer_folder})
  endif()
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld SHOAL_HAS_LLD)
  if(SHOAL_HAS_LLD)
    add_link_options(-fuse-ld=lld)
  endif()
endif()
