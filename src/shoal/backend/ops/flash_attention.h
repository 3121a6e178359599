#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

// A GPU's own ragged attention, from ATen.
namespace shoal::ops {

// Each sequence's first token and then the token count, on the device.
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

// For the device and dtype of `sample`.
bool has_flash_attention(const at::Tensor& sample, int64_t head_dim);

// Causal and differentiable. Tensors are contiguous [tokens, heads, head size].
at::Tensor flash_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                           const FlashShape& shape);

}  // namespace shoal::ops
