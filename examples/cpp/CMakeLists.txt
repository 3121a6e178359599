# cmake -S examples/cpp -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.25)
project(ShoalExamples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(Shoal 0.1 REQUIRED)
endif()

foreach(example generate zero)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE Shoal::shoal)
endforeach()
