#include "shoal/inference/cache_manager.h"

#include <algorithm>
#include <utility>

#include "shoal/core/parallel.h"

namespace shoal::inference {
namespace {

using layout::kBlockTokens;
using layout::kZeroState;

// A snapshot ends a chunk, and so costs one more forward pass. It must save at least this many tokens.
constexpr int64_t kLeastSnapshotTokens = 2 * kBlockTokens;

// A chat's next turn often renders the opening of the reply differently, as when it drops the reasoning. So a
// prompt's snapshot leaves out this many last tokens.
constexpr int64_t kGenerationPromptTokens = 8;

BlockTokens block_tokens(const CachedSequence& sequence, int64_t index) {
  return BlockTokens(&sequence.tokens[index * kBlockTokens], kBlockTokens);
}

int64_t missing_blocks(const CachedSequence& sequence) {
  return ceil_div(sequence.length(), kBlockTokens) - std::ssize(sequence.blocks);
}

// Extends a block table as far as the pool allows, and returns whether it then covers `tokens`.
bool extend_table(std::vector<int32_t>& table, int64_t tokens, BlockAllocator& pool) {
  while (std::ssize(table) * kBlockTokens < tokens) {
    if (pool.available() == 0) return false;
    table.push_back(pool.take());
  }
  return true;
}

// The last block is released first, so that eviction removes a prefix from its end and the start stays
// usable.
void shorten_table(std::vector<int32_t>& table, int64_t tokens, BlockAllocator& pool) {
  for (; std::ssize(table) > ceil_div(tokens, kBlockTokens); table.pop_back()) pool.release(table.back());
}

std::vector<int32_t> covering(const std::vector<int32_t>& table, int64_t tokens) {
  return {table.begin(), table.begin() + ceil_div(tokens, kBlockTokens)};
}

// The lengths at which to save the state. `branch` is the length that the prompt has in common with an
// earlier one.
std::vector<int64_t> plan_snapshots(const CachedSequence& sequence, int64_t branch) {
  const int64_t prompt_end = (sequence.length() - kGenerationPromptTokens) / kBlockTokens * kBlockTokens;
  std::vector<int64_t> lengths;
  for (const int64_t length : {std::min(branch, prompt_end), prompt_end}) {
    const int64_t last = lengths.empty() ? sequence.cached : lengths.back();
    if (length >= last + kLeastSnapshotTokens) lengths.push_back(length);
  }
  return lengths;
}

}  // namespace

CacheManager::CacheManager(const Limits& limits)
    : limits_(limits),
      blocks_(limits.cache.blocks, limits.spare.blocks),
      sliding_(limits.cache.sliding_blocks, limits.spare.sliding_blocks),
      states_(limits.cache.states, limits.spare.states) {}

bool CacheManager::may_share(const CachedSequence& sequence) const {
  return sequence.length() <= limits_.rope_changes_after.value_or(sequence.length());
}

// The number of blocks that no token from position `cached` on can see. The model must have a window.
int64_t CacheManager::blocks_behind_window(int64_t cached) const {
  return std::max<int64_t>(cached + 1 - *limits_.window, 0) / kBlockTokens;
}

void CacheManager::begin_batch() {
  for (const int32_t slot : read_snapshots_) states_.release(slot);
  read_snapshots_.clear();
  written_snapshots_.clear();
}

void CacheManager::free_unneeded(CachedSequence& sequence) {
  shorten_table(sequence.blocks, sequence.length(), blocks_);
  if (!limits_.window) return;
  shorten_table(sequence.sliding_blocks, sequence.length(), sliding_);
  for (int64_t& freed = sequence.freed_sliding_blocks; freed < blocks_behind_window(sequence.cached);
       ++freed) {
    sliding_.release(sequence.sliding_blocks[freed]);
  }
}

std::vector<CacheManager::Hit> CacheManager::look_up(const CachedSequence& sequence,
                                                     int64_t shareable) const {
  std::vector<Hit> hits;
  for (Prefix before = kEmptyPrefix; (std::ssize(hits) + 1) * kBlockTokens <= shareable;) {
    const auto find = [&](const BlockAllocator& pool) {
      return pool.find(before, block_tokens(sequence, std::ssize(hits)), sequence.salt);
    };
    const auto block = find(blocks_);
    if (!block) break;
    hits.push_back({*block, find(sliding_), find(states_)});
    before = block->prefix;
  }
  return hits;
}

// The longest prefix after which a sequence can go on: one that has its whole last window and a saved state.
int64_t CacheManager::usable_blocks(const std::vector<Hit>& hits) const {
  int64_t usable = 0;
  int64_t last_gap = 0;  // The sliding pool has every block from this one on.
  for (int64_t count = 1; count <= std::ssize(hits); ++count) {
    const Hit& hit = hits[count - 1];
    if (!hit.sliding_block) last_gap = count;
    const bool has_window = !limits_.window || last_gap <= blocks_behind_window(count * kBlockTokens);
    if (has_window && (hit.state || !is_recurrent())) usable = count;
  }
  return usable;
}

void CacheManager::share(CachedSequence& sequence, std::span<const Hit> hits) {
  if (hits.empty()) return;
  sequence.cached = std::ssize(hits) * kBlockTokens;
  sequence.prefix = hits.back().block.prefix;
  for (const Hit& hit : hits) sequence.blocks.push_back(blocks_.share(hit.block));
  if (limits_.window) {
    sequence.freed_sliding_blocks = blocks_behind_window(sequence.cached);
    sequence.sliding_blocks.resize(sequence.freed_sliding_blocks);
    for (const Hit& hit : hits.subspan(sequence.freed_sliding_blocks)) {
      sequence.sliding_blocks.push_back(sliding_.share(*hit.sliding_block));
    }
  }
  if (is_recurrent()) {
    sequence.state = states_.share(*hits.back().state);
    sequence.state_is_snapshot = true;
  }
}

bool CacheManager::has_room(const CachedSequence& sequence, int64_t headroom) const {
  if (blocks_.available() < missing_blocks(sequence) + headroom) return false;
  if (is_recurrent() && states_.available() == 0) return false;
  if (!limits_.window) return true;
  const int64_t held = std::ssize(sequence.sliding_blocks) - sequence.freed_sliding_blocks;
  return sliding_.available() >=
         std::min(missing_blocks(sequence), blocks_in_window(*limits_.window) - held) + headroom;
}

bool CacheManager::admit(CachedSequence& sequence, int64_t shareable, int64_t headroom) {
  const std::vector<Hit> hits = look_up(sequence, may_share(sequence) ? shareable : 0);
  share(sequence, std::span(hits).first(usable_blocks(hits)));
  if (written_snapshots_.contains(sequence.state) || !has_room(sequence, headroom)) {
    release(sequence);
    return false;
  }
  extend_table(sequence.blocks, sequence.length(), blocks_);
  if (is_recurrent() && may_share(sequence)) {
    sequence.snapshots = plan_snapshots(sequence, std::ssize(hits) * kBlockTokens);
  }
  return true;
}

bool CacheManager::may_copy(const CachedSequence& source, const CachedSequence& sequence,
                            int64_t tokens) const {
  return tokens % kBlockTokens != 0 && !is_recurrent() && may_share(source) && may_share(sequence) &&
         source.freed_sliding_blocks <= tokens / kBlockTokens;
}

bool CacheManager::copy_last_block(const CachedSequence& source, CachedSequence& sequence, int64_t tokens,
                                   ModelInput& input) {
  const int64_t index = tokens / kBlockTokens;
  if (sequence.cached != index * kBlockTokens) return false;
  if (limits_.window) {
    if (!extend_table(sequence.sliding_blocks, tokens, sliding_)) return false;
    input.sliding_block_copies.insert(input.sliding_block_copies.end(),
                                      {source.sliding_blocks[index], sequence.sliding_blocks[index]});
  }
  input.block_copies.insert(input.block_copies.end(), {source.blocks[index], sequence.blocks[index]});
  sequence.cached = tokens;
  return true;
}

bool CacheManager::grow(CachedSequence& sequence) {
  return extend_table(sequence.blocks, sequence.length(), blocks_) &&
         (!limits_.window || extend_table(sequence.sliding_blocks, sequence.cached + 1, sliding_));
}

// Takes blocks for the positions up to `end`, and returns how far they reach.
int64_t CacheManager::reserve(CachedSequence& sequence, int64_t end) {
  if (!extend_table(sequence.blocks, end, blocks_)) end = std::ssize(sequence.blocks) * kBlockTokens;
  if (limits_.window && !extend_table(sequence.sliding_blocks, end, sliding_)) {
    end = std::ssize(sequence.sliding_blocks) * kBlockTokens;
  }
  return end;
}

int64_t CacheManager::add_chunk(CachedSequence& sequence, int64_t end, ModelInput& input) {
  const bool needs_slot = is_recurrent() && (sequence.state == kZeroState || sequence.state_is_snapshot);
  if (needs_slot && states_.available() == 0) return 0;
  if (!sequence.snapshots.empty()) end = std::min(end, sequence.snapshots.front());
  end = reserve(sequence, end);
  const int64_t begin = sequence.cached;
  if (begin == end) return 0;

  const int32_t read_state = sequence.state;
  if (sequence.state_is_snapshot) read_snapshots_.push_back(read_state);
  if (needs_slot) sequence.state = states_.take();
  input.chunks.push_back({begin, end - begin, covering(sequence.blocks, end), read_state, sequence.state,
                          std::exchange(sequence.deferred, 0)});
  if (limits_.window) input.sliding_blocks.push_back(covering(sequence.sliding_blocks, end));

  sequence.cached = end;
  sequence.state_is_snapshot = !sequence.snapshots.empty() && end == sequence.snapshots.front();
  if (sequence.state_is_snapshot) {
    sequence.snapshots.erase(sequence.snapshots.begin());
    written_snapshots_.insert(sequence.state);
  }
  if (may_share(sequence)) publish(sequence, begin);
  return end - begin;
}

int64_t CacheManager::extend_chunk(CachedSequence& sequence, int64_t count, size_t index, ModelInput& input) {
  const int64_t end = reserve(sequence, sequence.cached + count);
  if (end == sequence.cached) return 0;
  layout::PagedChunk& chunk = input.chunks[index];
  chunk.count = end - chunk.cached;
  chunk.blocks = covering(sequence.blocks, end);
  chunk.write_state = layout::kDiscardedState;
  if (limits_.window) input.sliding_blocks[index] = covering(sequence.sliding_blocks, end);
  if (is_recurrent()) sequence.deferred = 1;
  return end - sequence.cached;
}

bool CacheManager::add_draft_chunk(CachedSequence& sequence, layout::Range positions, ModelInput& input) {
  if (reserve(sequence, positions.end) < positions.end) return false;
  input.chunks.push_back({positions.begin, positions.size(), covering(sequence.blocks, positions.end),
                          sequence.state, layout::kDiscardedState});
  if (limits_.window) input.sliding_blocks.push_back(covering(sequence.sliding_blocks, positions.end));
  return true;
}

void CacheManager::accept(CachedSequence& sequence) {
  ++sequence.cached;
  if (is_recurrent()) ++sequence.deferred;
  if (may_share(sequence)) publish(sequence, sequence.cached - 1);
}

// Adds the blocks that the tokens from `begin` on have filled to the prefix cache. Every pool files its entry
// under the key of the main pool's block.
void CacheManager::publish(CachedSequence& sequence, int64_t begin) {
  const int64_t full_blocks = sequence.cached / kBlockTokens;
  for (int64_t index = begin / kBlockTokens; index < full_blocks; ++index) {
    const auto publish_in = [&](BlockAllocator& pool, int32_t block) {
      return pool.publish(block, sequence.prefix, block_tokens(sequence, index), sequence.salt);
    };
    if (limits_.window) publish_in(sliding_, sequence.sliding_blocks[index]);
    if (sequence.state_is_snapshot && index + 1 == full_blocks) publish_in(states_, sequence.state);
    sequence.prefix = publish_in(blocks_, sequence.blocks[index]);
  }
}

void CacheManager::release(CachedSequence& sequence) {
  shorten_table(sequence.blocks, 0, blocks_);
  for (int64_t i = std::ssize(sequence.sliding_blocks) - 1; i >= sequence.freed_sliding_blocks; --i) {
    sliding_.release(sequence.sliding_blocks[i]);
  }
  if (sequence.state != kZeroState) states_.release(sequence.state);
  sequence = {.tokens = std::move(sequence.tokens), .salt = std::move(sequence.salt)};
}

}  // namespace shoal::inference
