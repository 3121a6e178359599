#pragma once

#include <cstdint>
#include <vector>

namespace shoal::layout {

// The KV cache is allocated in blocks of this many consecutive tokens of one sequence.
inline constexpr int64_t kBlockTokens = 16;

// In place of a slot: the state of zeros with which a sequence starts.
inline constexpr int32_t kZeroState = -1;

// In place of a slot to write: the state after the chunk is not kept.
inline constexpr int32_t kDiscardedState = -2;

// The consecutive tokens of one sequence that are scheduled in one forward pass. Their cached prefix may
// include blocks that an earlier chunk of the same batch writes.
struct PagedChunk {
  int64_t cached = 0;  // The number of earlier tokens, whose keys and values are in the cache.
  int64_t count = 0;   // The number of new tokens, at least 1.

  // The block table, which covers both the cached and the new tokens. For a layer with a sliding window, the
  // blocks that lie wholly behind the first new token's window have been freed, and may hold anything.
  std::vector<int32_t> blocks;

  // Recurrent layers read the state after the cached tokens from one slot, and write the state after the new
  // tokens to a slot that may be the same. No chunk reads a slot that another chunk of its batch writes.
  int32_t read_state = kZeroState;
  int32_t write_state = 0;

  // A state cannot be cut back, so a chunk with drafted tokens discards its state. The sequence's chunk in
  // the very next pass then says how many of that chunk's tokens were accepted, and they are applied first.
  int64_t replayed = 0;
};

// The sizes of the cache's three pools. Each numbers its blocks or slots from 0.
struct CacheSize {
  int64_t blocks = 0;          // For layers that attend to the whole sequence.
  int64_t sliding_blocks = 0;  // For layers with a sliding window.
  int64_t states = 0;          // For recurrent layers.
};

}  // namespace shoal::layout
