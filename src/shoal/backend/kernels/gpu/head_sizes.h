#pragma once

#include <cstdint>

namespace shoal::kernels::gpu {

inline constexpr int kMaxHeadSize = 256;

// Whether attend_cached can take it.
constexpr bool takes_head_size(int64_t size) { return size % 2 == 0 && size <= kMaxHeadSize; }

}  // namespace shoal::kernels::gpu
