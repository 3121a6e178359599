#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// Folds the sources, first to last, into `out`, which may be one of them. Each holds `count` elements.
// With `prefetch_next`, as much again after `out` is fetched from memory meanwhile, for the next round.
using Reducer = void (*)(std::byte* out, std::span<const std::byte* const> sources, int64_t count,
                         bool prefetch_next);

// Null for a type that cannot be reduced.
Reducer reducer_for(c10::ScalarType type, Reduction reduction);

}  // namespace shoal::comm
