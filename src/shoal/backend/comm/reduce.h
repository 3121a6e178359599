#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// Reduces the sources, first to last, into `out`, which may be one of them. Each has `count` elements. With
// `prefetch_next`, the `count` elements after `out` are prefetched for the next round.
using Reducer = void (*)(std::byte* out, std::span<const std::byte* const> sources, int64_t count,
                         bool prefetch_next);

// Returns null for a type that cannot be reduced.
Reducer reducer_for(c10::ScalarType type, Reduction reduction);

}  // namespace shoal::comm
