#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "shoal/core/layout/range.h"
#include "shoal/inference/block_allocator.h"
#include "shoal/inference/limits.h"

namespace shoal::inference {

// A sequence's tokens, and the part of the cache that it holds.
struct CachedSequence {
  std::vector<int32_t> tokens;
  std::string salt;    // Sequences share a prefix only if their salts are equal.
  int64_t cached = 0;  // Tokens in the cache, including those of the scheduled batch, but no drafted ones.

  std::vector<int32_t> blocks;   // For all the tokens, also those that are not yet computed.
  Prefix prefix = kEmptyPrefix;  // Of the full blocks among the cached tokens.

  std::vector<int32_t> sliding_blocks;  // Taken as chunks are scheduled.
  int64_t freed_sliding_blocks = 0;     // That many at the start are no longer held.

  int32_t state = layout::kZeroState;  // The slot of the recurrent state after the cached tokens.
  bool state_is_snapshot = false;      // If so, other sequences may read it, and it must not be overwritten.
  std::vector<int64_t> snapshots;      // The lengths at which snapshots are still to be saved, ascending.
  int64_t deferred = 0;  // The last cached tokens that the state still lacks; see PagedChunk::replayed.

  int64_t length() const { return std::ssize(tokens); }
};

// Gives sequences their KV blocks and recurrent states, and keeps the prefix cache. It uses no tensors.
//
// Layers with a sliding window have a pool of their own, whose blocks are freed once they are behind the
// window. A recurrent state cannot be cut back to a shorter prefix, so the prefix cache holds snapshots of it
// at a few block boundaries: near the end of a prompt, and where a prompt branches off from an earlier one. A
// prefix is reused up to the last boundary at which every pool still has what the next token needs.
class CacheManager {
 public:
  explicit CacheManager(const Limits& limits);

  // Call it once the last batch has run, before scheduling the next. Then call `free_unneeded` for each
  // running sequence, which frees the blocks behind its window and those of rejected tokens.
  void begin_batch();
  void free_unneeded(CachedSequence& sequence);

  // Gives a sequence that holds nothing the cached prefix of its first `shareable` tokens, and blocks for the
  // rest. It returns false, and the sequence still holds nothing, unless `headroom` blocks would remain. It
  // also does so if the sequence should wait for a snapshot that this batch writes.
  bool admit(CachedSequence& sequence, int64_t shareable, int64_t headroom);

  // The prefix cache holds only full blocks. For two sequences with the same first `tokens`, this says
  // whether those end within a block, and one sequence may take a copy of that block from the other.
  bool may_copy(const CachedSequence& source, const CachedSequence& sequence, int64_t tokens) const;

  // Schedules that copy for a sequence that has just been admitted, if it has all the blocks before that one.
  // The source's block must hold the tokens before the batch runs. Returns whether it was scheduled.
  bool copy_last_block(const CachedSequence& source, CachedSequence& sequence, int64_t tokens,
                       ModelInput& input);

  // Takes the blocks without which a running sequence cannot advance. Returns false if a pool has run out.
  bool grow(CachedSequence& sequence);

  // Schedules the sequence's next tokens up to `end` at most, and returns their count. Unless that is 0, it
  // appends their chunk to `input`. A chunk may end early to save a snapshot, or because a pool has run out.
  int64_t add_chunk(CachedSequence& sequence, int64_t end, ModelInput& input);

  // Drafted tokens take only blocks that are free, write no state, and enter the prefix cache only once they
  // are accepted. This lengthens the sequence's chunk, which has one token and this index in `input`, by as
  // many of `count` drafted tokens as fit. It returns their count.
  int64_t extend_chunk(CachedSequence& sequence, int64_t count, size_t index, ModelInput& input);

  // Appends a chunk of drafted tokens alone, and returns whether they fit.
  bool add_draft_chunk(CachedSequence& sequence, layout::Range positions, ModelInput& input);

  // Counts the next drafted token as cached. It must have been computed, and be among the sequence's tokens.
  void accept(CachedSequence& sequence);

  void release(CachedSequence& sequence);

  bool is_recurrent() const { return limits_.cache.states > 0; }

  layout::CacheSize in_use() const { return {blocks_.in_use(), sliding_.in_use(), states_.in_use()}; }

  // The share in use of the fuller pool of blocks, from 0 to 1.
  double usage() const { return std::max(blocks_.usage(), sliding_.usage()); }

 private:
  // What the prefix cache has for one block of a sequence.
  struct Hit {
    BlockAllocator::Shared block;
    std::optional<BlockAllocator::Shared> sliding_block, state;
  };

  bool may_share(const CachedSequence& sequence) const;
  int64_t blocks_behind_window(int64_t cached) const;
  std::vector<Hit> look_up(const CachedSequence& sequence, int64_t shareable) const;
  int64_t usable_blocks(const std::vector<Hit>& hits) const;
  void share(CachedSequence& sequence, std::span<const Hit> hits);
  bool has_room(const CachedSequence& sequence, int64_t headroom) const;
  int64_t reserve(CachedSequence& sequence, int64_t end);
  void publish(CachedSequence& sequence, int64_t begin);

  Limits limits_;
  BlockAllocator blocks_, sliding_, states_;
  std::vector<int32_t> read_snapshots_;  // The scheduled batch reads these, so they are held until it ends.
  std::set<int32_t> written_snapshots_;  // It writes these, so no other chunk of it may read them.
};

}  // namespace shoal::inference
