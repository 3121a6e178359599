#pragma once

#include "shoal/backend/kernels/common/array.h"
#include "shoal/core/layout/paging.h"

namespace shoal::kernels {

// One layer of the paged KV cache. Within a block, each KV head stores its keys as [head_dim, kBlockTokens]
// and then its values as [kBlockTokens, head_dim]. Keys are transposed so that one SIMD vector holds the same
// dimension of several tokens.
struct KvLayer {
  // Kernels load whole vectors, so this many bytes after the last block must be readable.
  static constexpr int64_t kSlackBytes = 256;

  Array first_block;
  int64_t block_stride;
  int64_t num_kv_heads, head_dim;
  int64_t latent_dim = 0;  // As in ops::KvShape. Unless it is 0, a head stores only its keys.

  SHOAL_HOST_DEVICE Array keys(int64_t block, int64_t head) const {
    const int64_t parts = latent_dim > 0 ? 1 : 2;
    return first_block + (block * block_stride + parts * head * head_dim * layout::kBlockTokens);
  }
  SHOAL_HOST_DEVICE Array values(int64_t block, int64_t head) const {
    return keys(block, head) + head_dim * layout::kBlockTokens;
  }

  int64_t value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }
};

}  // namespace shoal::kernels
