#pragma once

#include <cstdint>
#include <vector>

namespace shoal::layout {

// The KV cache is allocated in blocks of this many consecutive tokens of one sequence.
inline constexpr int64_t kBlockTokens = 16;

// The consecutive tokens of one sequence that are scheduled in one forward pass. Their cached prefix may
// include blocks that an earlier chunk of the same batch writes.
struct PagedChunk {
  int64_t cached = 0;           // The number of earlier tokens, whose keys and values are in the cache.
  int64_t count = 0;            // The number of new tokens, at least 1.
  std::vector<int32_t> blocks;  // The block table, which covers both the cached and the new tokens.
};

}  // namespace shoal::layout
