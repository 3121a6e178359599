#pragma once

#include <chrono>
#include <utility>

namespace shoal {

class Stopwatch {
 public:
  // Returns the seconds since construction or the previous lap.
  double lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace shoal
