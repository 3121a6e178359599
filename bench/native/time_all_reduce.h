#pragma once

#include <chrono>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <span>
#include <sstream>
#include <stdexcept>

// The loop that times an all-reduce of fp32 values on two ranks. bench/peers/collectives.py has its twin.
namespace shoal::bench {

// Each call after the first doubles the values, so they start small, and the last ones show every call.
inline float start_value(int64_t index) { return static_cast<float>(index % 251 + 1) * 0x1p-100F; }

// Prints the mean seconds a call of each batch, as a line of JSON. `all_reduce` sums `values` in place.
template <typename AllReduce, typename Barrier>
void time_all_reduce(std::span<float> values, int rank, int batches, int calls, const AllReduce& all_reduce,
                     const Barrier& barrier) {
  std::ostringstream seconds;
  bool is_right = true;
  for (int batch = 0; batch < batches; ++batch) {
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = start_value(i) * (rank + 1);
    barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) all_reduce();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    seconds << (batch > 0 ? ", " : "") << taken.count() / calls;
    const double growth = std::ldexp(3.0, calls - 1);
    for (int64_t i = 0; i < std::ssize(values); ++i) is_right &= values[i] == start_value(i) * growth;
  }
  if (!is_right) throw std::runtime_error("the sums are wrong");
  if (rank == 0) std::cout << "[" << seconds.str() << "]\n";
}

}  // namespace shoal::bench
