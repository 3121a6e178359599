#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "shoal/core/layout/paging.h"

namespace shoal::inference {

// Identifies the tokens from a sequence's start to the end of one of its blocks. Ids are never reused.
using Prefix = int64_t;
inline constexpr Prefix kEmptyPrefix = 0;

using BlockTokens = std::span<const int32_t, layout::kBlockTokens>;

// Allocates the blocks of one pool of the cache and counts references to them. A full block can be published
// to the prefix cache, so that other sequences with the same prefix share it. After its last user it stays
// cached as a spare, until it is evicted.
class BlockAllocator {
 public:
  struct Shared {
    int32_t block;
    Prefix prefix;
  };

  // A block takes physical memory from its first use on. Once there are more than `max_spares` spares, the
  // oldest is evicted instead of using a new block, which bounds the memory of the prefix cache.
  BlockAllocator(int64_t capacity, int64_t max_spares) : capacity_(capacity), max_spares_(max_spares) {}

  int64_t in_use() const { return in_use_; }
  int64_t available() const { return capacity_ - in_use_; }
  double usage() const { return capacity_ == 0 ? 0 : static_cast<double>(in_use_) / capacity_; }

  // One must be available.
  int32_t take();
  void release(int32_t block);

  // Records that `block` holds `tokens`, which follow the prefix `before`, and returns the prefix that ends
  // with them. Only sequences with the same `salt` share blocks.
  Prefix publish(int32_t block, Prefix before, BlockTokens tokens, std::string_view salt);

  // The published block that holds `tokens` after `before`, if there is one. The next take() may evict it.
  std::optional<Shared> find(Prefix before, BlockTokens tokens, std::string_view salt) const;

  // Adds a user to a block that was found, and returns its number.
  int32_t share(const Shared& found);

 private:
  // The key holds the tokens and not a hash of them, so prefixes cannot collide. Only a first block's key
  // holds the salt, since the prefix id implies it from there on.
  using Index = std::map<std::tuple<Prefix, std::array<int32_t, layout::kBlockTokens>, std::string>, Shared>;

  struct Block {
    int32_t users = 0;
    std::optional<Index::iterator> entry;  // If it is published.
    std::list<int32_t>::iterator place;    // If it is a spare.
  };

  static Index::key_type key_of(Prefix before, BlockTokens tokens, std::string_view salt);
  int32_t find_unused();

  int64_t capacity_;
  int64_t max_spares_;
  int64_t in_use_ = 0;
  Prefix last_prefix_ = kEmptyPrefix;
  std::vector<Block> blocks_;  // Those that have ever been used.
  std::vector<int32_t> empty_;
  std::list<int32_t> spares_;  // In the order of their release.
  Index published_;
};

}  // namespace shoal::inference
