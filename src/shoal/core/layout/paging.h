#pragma once

#include <cstdint>
#include <vector>

namespace shoal::layout {

// The KV cache is handed out in blocks of this many consecutive tokens of one sequence.
inline constexpr int64_t kBlockTokens = 16;

// The consecutive tokens that one sequence brings to a pass. They may follow blocks that an earlier chunk of
// the same pass writes.
struct PagedChunk {
  int64_t cached = 0;           // The position of the first; the tokens before it are in the cache.
  int64_t count = 0;            // At least 1.
  std::vector<int32_t> blocks;  // Block i holds the positions from i x kBlockTokens, these tokens included.
};

}  // namespace shoal::layout
