#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/ops/packed_weight.h"

namespace shoal::nn {

// An adapter's change to this rank's shard of a linear layer. The layer's output x Wᵀ becomes
// gains * (x Wᵀ + x downᵀ upᵀ) + bias. All the tensors are fp32 and on the host.
struct LoraUpdate {
  at::Tensor down;   // [rank, inputs]
  at::Tensor up;     // [outputs, rank], already multiplied by alpha / rank.
  at::Tensor gains;  // [outputs] with DoRA, and otherwise undefined.
  at::Tensor bias;   // [outputs] with "lora_bias", and otherwise undefined.
};

// One adapter's updates to linear layers with a common input, packed for generation. They are kept in fp32
// and apart from the base, because a trained update is often smaller than the last bit of a 16-bit weight.
class PackedLora {
 public:
  // A layer's output width on this rank, and its update. At least one of the layers must have an update.
  using Part = std::pair<int64_t, std::optional<LoraUpdate>>;

  explicit PackedLora(std::span<const Part> parts);

  // Updates `output` in place. It holds the base weights' products with x side by side, without any bias.
  void apply(const at::Tensor& x, const at::Tensor& output) const;

 private:
  std::optional<ops::PackedWeight> down_, up_;  // The layers' factors: stacked, and block-diagonal.
  at::Tensor gains_, bias_;                     // Undefined if no layer has them.
};

}  // namespace shoal::nn
