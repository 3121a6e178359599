#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

// ATen's variable-length flash attention, which only GPUs have. It has no cap, no bias and no sinks.
namespace shoal::ops {

// The cumulative sequence lengths (cu_seqlens) on the device, and the longest length.
struct RaggedOffsets {
  explicit RaggedOffsets(const std::vector<int64_t>& offsets);

  at::Tensor on_device;  // int32
  int64_t longest = 0;
};

struct FlashShape {
  RaggedOffsets queries, keys;  // A sequence's last query sees its last key.
  float scale;
  std::optional<int64_t> window;
};

// Whether flash attention supports this head size on the device and in the dtype of `sample`.
bool has_flash_attention(const at::Tensor& sample, int64_t head_dim);

// Differentiable causal attention. Tensors are contiguous [tokens, heads, head_dim].
at::Tensor flash_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                           const FlashShape& shape);

}  // namespace shoal::ops
