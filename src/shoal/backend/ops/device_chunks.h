#pragma once

#include <map>
#include <optional>

#include "shoal/backend/ops/flash_attention.h"
#include "shoal/backend/ops/paged_attention.h"

namespace shoal::ops {

// A batch's block tables and positions in GPU memory, uploaded once for all layers, and paged attention on
// them.
//
// Decoding uses Shoal's kernel. Prompts gather their keys and values and use flash attention where it
// applies. Its paged form needs blocks of 256 tokens, which would waste cache and share few prefixes, whereas
// the gather costs little compared with the attention.
class DeviceChunks {
 public:
  // Returns nothing unless GPU kernels are in use.
  static std::optional<DeviceChunks> if_useful(std::span<const layout::PagedChunk> chunks);

  void attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, KvCache& cache,
              const PagedAttention& attention, const at::Tensor& out) const;

 private:
  // The chunks that follow the single-token chunks at the start of the batch.
  struct Prompts {
    RaggedOffsets queries, keys;
    at::Tensor blocks, slots;  // The cache block and slot of each key that they see, earlier ones included.
  };

  explicit DeviceChunks(std::span<const layout::PagedChunk> chunks);
  const Prompts& prompts_for(const PagedAttention& attention) const;
  at::Tensor attend_prompts(const at::Tensor& queries, const KvCache& cache,
                            const PagedAttention& attention) const;

  at::Tensor positions_, table_starts_, tables_;  // See kernels::TokenPlaces.
  int64_t longest_ = 0;
  int64_t decodes_ = 0;
  mutable std::map<std::optional<int64_t>, Prompts>
      prompts_;  // By window. The first layer with each makes it.
};

}  // namespace shoal::ops
