#pragma once

#include <map>
#include <optional>

#include "shoal/backend/ops/paged_attention.h"
#include "shoal/backend/ops/recurrent_states.h"

// What the layers remember about earlier tokens during generation. A new kind of cache or state is a new
// member of these two types; the inference engine sees only the three pools of layout::CacheSize.
namespace shoal::nn {

// The caches that a model's layers ask for, by layer index.
struct CacheSpec {
  struct KeysAndValues {
    int64_t num_kv_heads, head_dim;
    std::optional<int64_t> window;  // If set, the blocks behind it are freed.
    int64_t latent_dim = 0;         // As in ops::KvShape.
    auto operator<=>(const KeysAndValues&) const = default;
  };

  std::map<int64_t, KeysAndValues> kv;
  std::map<int64_t, int64_t> states;  // The number of fp32 values in one sequence's recurrent state.

  // Summed over the layers without a window, and over those with one.
  int64_t bytes_per_token(DType dtype) const;
  int64_t sliding_bytes_per_token(DType dtype) const;
  int64_t state_bytes() const;

  // The widest, if any layer has one.
  std::optional<int64_t> window() const;
};

// The memory for a CacheSpec. Layers of equal shape share one paged tensor. A block number is valid in all
// the tensors of its pool, so a sequence has one block table for the layers with a window and one for the
// others.
class Cache {
 public:
  struct KvSlot {
    ops::KvCache& pages;
    int64_t index;  // Among the layers that share those pages.
    std::optional<int64_t> window;
  };

  Cache(const CacheSpec& spec, DType dtype, const layout::CacheSize& size);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  const KvSlot& kv(int64_t layer) { return kv_slots_.at(layer); }

  // Copies the keys and values of one block to another, in all the layers of one pool.
  void copy_block(int64_t from, int64_t to, bool in_sliding_pool);

  // fp32 [slots, values], with contiguous rows that start on cache lines. A slot is uninitialized until a
  // chunk writes it.
  const at::Tensor& states(int64_t layer) const { return states_.at(layer); }
  ops::DeferredTokens& deferred_tokens(int64_t layer) { return deferred_tokens_[layer]; }

 private:
  std::map<CacheSpec::KeysAndValues, ops::KvCache> kv_pages_;
  std::map<int64_t, KvSlot> kv_slots_;
  std::map<int64_t, at::Tensor> states_;
  std::map<int64_t, ops::DeferredTokens> deferred_tokens_;
};

// In generation, where the cache holds each sequence's earlier tokens, and where the new ones go.
struct AttentionMetadata {
  Cache& cache;
  std::span<const layout::PagedChunk> chunks;
  std::span<const int64_t> lengths;  // For each chunk, as in SequenceSpan.
  const ops::DeviceChunks* on_device = nullptr;

  // The keys and values of rows without an adapter are rounded to this dtype. Adapters make the cache fp32,
  // and those rows must still get the results of the base model with its own 16-bit cache.
  DType base_dtype = DType::Fp32;

  // The same chunks, with the block tables of the layers that have a window.
  std::span<const layout::PagedChunk> sliding_chunks = chunks;
  const ops::DeviceChunks* sliding_on_device = on_device;

  // The arguments for attending to the pages of this layer, with its window and its block tables.
  ops::PagedAttention paged(int64_t layer, float scale) const;
};

}  // namespace shoal::nn
