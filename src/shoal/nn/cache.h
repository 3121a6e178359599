#pragma once

#include <map>

#include "shoal/backend/ops/paged_attention.h"

// What the layers remember about earlier tokens during generation. A new kind of cache or state is a new
// member of these two types; the inference engine sees only a number of blocks and their size.
namespace shoal::nn {

// The caches that a model's layers ask for, by layer index.
struct CacheSpec {
  struct KeysAndValues {
    int64_t num_kv_heads, head_dim;
    auto operator<=>(const KeysAndValues&) const = default;
  };

  std::map<int64_t, KeysAndValues> kv;

  int64_t bytes_per_token(DType dtype) const;
};

// The memory for a CacheSpec. Layers of equal shape share one paged tensor. A block number is valid in all of
// them, so a sequence has a single block table.
class Cache {
 public:
  struct KvSlot {
    ops::KvCache& pages;
    int64_t index;  // Among the layers that share those pages.
  };

  Cache(const CacheSpec& spec, DType dtype, int64_t blocks);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  const KvSlot& kv(int64_t layer) { return kv_slots_.at(layer); }

 private:
  std::map<CacheSpec::KeysAndValues, ops::KvCache> kv_pages_;
  std::map<int64_t, KvSlot> kv_slots_;
};

}  // namespace shoal::nn
