#pragma once

#include <cstdint>

namespace shoal::kernels::gpu {

inline constexpr int kMaxHeadDim = 512;

// Whether attend_cached supports heads of this size.
constexpr bool takes_head_dim(int64_t size) { return size % 2 == 0 && size <= kMaxHeadDim; }

}  // namespace shoal::kernels::gpu
