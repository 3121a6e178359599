#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "shoal/backend/kernels/common/kv_layer.h"
#include "shoal/core/dtype.h"

namespace shoal::ops {

struct KvShape {
  int64_t layers, num_kv_heads, head_dim;
  DType dtype;

  // Unless this is 0, a value is the first `latent_dim` elements of its key, and is not stored a second time.
  int64_t latent_dim = 0;

  int64_t parts() const { return latent_dim > 0 ? 1 : 2; }  // The keys, and perhaps the values.
  int64_t bytes_per_token() const { return parts() * layers * num_kv_heads * head_dim * bytes_of(dtype); }
};

// The paged KV cache of all layers. On the CPU, a block takes no memory until it is first written.
class KvCache {
 public:
  KvCache(const KvShape& shape, int64_t blocks);

  const KvShape& shape() const { return shape_; }

  // [blocks, layers, KV heads, parts, kBlockTokens x head_dim], with each head laid out as in
  // kernels::KvLayer.
  const at::Tensor& storage() const { return storage_; }

  // One layer, as the kernels take it and as views of [blocks, kBlockTokens, key heads, head size].
  kernels::KvLayer layer(int64_t index) const;
  at::Tensor keys(int64_t layer) const;
  at::Tensor values(int64_t layer) const;

 private:
  KvShape shape_;
  at::Tensor storage_;
};

class DeviceChunks;

struct PagedAttention {
  int64_t layer;
  std::span<const layout::PagedChunk> chunks;  // The tensors hold their tokens in this order.
  float scale;
  std::optional<int64_t> window;  // A query sees at most this many keys, its own included.
  at::Tensor key_bias;            // If defined, fp32 [query heads, positions], added to the scaled scores.
  // The same chunks on the GPU, which otherwise takes the plain form.
  const DeviceChunks* on_device = nullptr;
  float softcap = 0;  // This and the next are as in AttentionShape.
  at::Tensor sinks;

  // The first position that any of a chunk's tokens sees. Earlier blocks may hold anything, even NaN.
  int64_t first_seen(const layout::PagedChunk& chunk) const {
    return window && chunk.cached >= *window ? chunk.cached - *window + 1 : 0;
  }
};

// Stores the keys and values in the cache's dtype, and then attends causally to the cache. Tensors are fp32
// [tokens, heads x head_dim], and may be column ranges of a wider tensor. On the CPU, a token's result does
// not depend on the chunking, the other sequences or the thread count.
//
// With undefined keys and values nothing is stored, and the chunks may be any runs of tokens that the cache
// already holds. A cache of latents takes no values, and the result's heads have its `latent_dim`.
at::Tensor paged_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                           KvCache& cache, const PagedAttention& attention);

}  // namespace shoal::ops
