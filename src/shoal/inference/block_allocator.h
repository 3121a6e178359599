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

// Names the tokens from a sequence's start to the end of one of its blocks. A name is never given twice.
using Prefix = int64_t;
inline constexpr Prefix kEmptyPrefix = 0;

using BlockTokens = std::span<const int32_t, layout::kBlockTokens>;

// Hands out the blocks of the KV cache and counts their users. A full block can be published, so that other
// sequences with the same prefix share it. It then outlives its last user, as a spare, until it is needed.
class BlockAllocator {
 public:
  struct Shared {
    int32_t block;
    Prefix prefix;
  };

  // A block costs memory from its first use on, so a fresh one is taken only while there are at most
  // `max_spares` spares. The blocks ever used thus exceed the peak in use by no more than that.
  BlockAllocator(int64_t capacity, int64_t max_spares) : capacity_(capacity), max_spares_(max_spares) {}

  int64_t in_use() const { return in_use_; }
  int64_t available() const { return capacity_ - in_use_; }

  // One must be available.
  int32_t take();
  void release(int32_t block);

  // Says that `block` holds `tokens`, which follow `before`. Returns the prefix that ends with them. Only
  // sequences with the same `salt` share blocks.
  Prefix publish(int32_t block, Prefix before, BlockTokens tokens, std::string_view salt);

  // Adds a user to the published block that holds `tokens` after `before`, if there is one.
  std::optional<Shared> share(Prefix before, BlockTokens tokens, std::string_view salt);

 private:
  // The key holds the tokens themselves, so two prefixes are never mistaken for each other. Only a first
  // block's key holds the salt, which the prefix implies from there on.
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
