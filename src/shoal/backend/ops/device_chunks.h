#pragma once

#include <optional>

#include "shoal/backend/ops/flash_attention.h"
#include "shoal/backend/ops/paged_attention.h"

namespace shoal::ops {

// A pass's chunks as tables in a GPU's memory, made once for all layers, and paged attention on them.
//
// Decodes go to Shoal's kernel. Prompts gather their keys and go to flash attention where there is one: its
// own paged form needs blocks of 256 tokens, which would waste cache and share few prefixes, and the gather
// costs little beside the attention.
class DeviceChunks {
 public:
  // Nothing unless GPU kernels are in use.
  static std::optional<DeviceChunks> if_useful(std::span<const layout::PagedChunk> chunks);

  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                    KvCache& cache, const PagedAttention& attention) const;

 private:
  // The chunks after the leading decodes.
  struct Prompts {
    RaggedOffsets queries, keys;
    at::Tensor blocks, slots;  // Of each of their keys, cached ones included.
  };

  explicit DeviceChunks(std::span<const layout::PagedChunk> chunks);
  static Prompts describe_prompts(std::span<const layout::PagedChunk> chunks);
  at::Tensor attend_prompts(const at::Tensor& queries, const KvCache& cache,
                            const PagedAttention& attention) const;

  at::Tensor positions_, table_starts_, tables_;  // See kernels::TokenPlaces.
  int64_t longest_ = 0;
  int64_t decodes_ = 0;
  std::optional<Prompts> prompts_;
};

}  // namespace shoal::ops
