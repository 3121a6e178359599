#include "shoal/inference/block_allocator.h"

#include <algorithm>
#include <utility>

#include "shoal/core/error.h"

namespace shoal::inference {

BlockAllocator::Index::key_type BlockAllocator::key_of(Prefix before, BlockTokens tokens,
                                                       std::string_view salt) {
  Index::key_type key(before, {}, std::string(before == kEmptyPrefix ? salt : ""));
  std::ranges::copy(tokens, std::get<1>(key).begin());
  return key;
}

int32_t BlockAllocator::find_unused() {
  if (!empty_.empty()) {
    const int32_t block = empty_.back();
    empty_.pop_back();
    return block;
  }
  if (std::ssize(blocks_) < capacity_ && std::ssize(spares_) <= max_spares_) {
    blocks_.emplace_back();
    return static_cast<int32_t>(blocks_.size() - 1);
  }
  const int32_t oldest = spares_.front();
  spares_.pop_front();
  published_.erase(*blocks_[oldest].entry);
  return oldest;
}

int32_t BlockAllocator::take() {
  ensure(available() > 0, "the KV cache has no block left");
  const int32_t block = find_unused();
  blocks_[block] = {.users = 1};
  ++in_use_;
  return block;
}

void BlockAllocator::release(int32_t block) {
  Block& state = blocks_[block];
  if (--state.users > 0) return;
  --in_use_;
  if (state.entry) {
    state.place = spares_.insert(spares_.end(), block);
  } else {
    empty_.push_back(block);
  }
}

Prefix BlockAllocator::publish(int32_t block, Prefix before, BlockTokens tokens, std::string_view salt) {
  const auto [entry, is_first] =
      published_.try_emplace(key_of(before, tokens, salt), Shared{block, ++last_prefix_});
  if (!is_first) {
    // Another block has these contents already, and stays the shared one while it is in use. A spare gives
    // way, because it would be evicted before the later blocks of this sequence, which are found through it.
    Block& other = blocks_[entry->second.block];
    if (other.users > 0) return entry->second.prefix;
    spares_.erase(other.place);
    empty_.push_back(std::exchange(entry->second.block, block));
  }
  blocks_[block].entry = entry;
  return entry->second.prefix;
}

std::optional<BlockAllocator::Shared> BlockAllocator::find(Prefix before, BlockTokens tokens,
                                                           std::string_view salt) const {
  const auto entry = published_.find(key_of(before, tokens, salt));
  return entry == published_.end() ? std::nullopt : std::optional(entry->second);
}

int32_t BlockAllocator::share(const Shared& found) {
  if (Block& state = blocks_[found.block]; state.users++ == 0) {
    spares_.erase(state.place);
    ++in_use_;
  }
  return found.block;
}

}  // namespace shoal::inference
