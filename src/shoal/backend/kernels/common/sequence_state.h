#pragma once

#include <cstdint>

namespace shoal::kernels {

// The consecutive tokens of one sequence, and the fp32 state that a recurrent operation carries across them.
struct SequenceState {
  int64_t begin = 0, end = 0;
  const float* before = nullptr;  // Null stands for zeros.
  float* after = nullptr;         // It may be the same memory as `before`. Null if it is not kept.
};

}  // namespace shoal::kernels
