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

  SHOAL_HOST_DEVICE Array keys(int64_t block, int64_t head) const {
    return first_block + (block * block_stride + 2 * head * head_dim * layout::kBlockTokens);
  }
  SHOAL_HOST_DEVICE Array values(int64_t block, int64_t head) const {
    return keys(block, head) + head_dim * layout::kBlockTokens;
  }
};

}  // namespace shoal::kernels
