#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/ops/packed_weight.h"

namespace shoal::nn {

// What an adapter does to this rank's share of a linear layer, whose result x Wᵀ becomes
// gains * (x Wᵀ + x downᵀ upᵀ) + bias. All are fp32 and on the host.
struct LoraUpdate {
  at::Tensor down;   // [rank, inputs]
  at::Tensor up;     // [outputs, rank], already times alpha / rank.
  at::Tensor gains;  // [outputs] with DoRA, and otherwise undefined.
  at::Tensor bias;   // [outputs] with "lora_bias", and otherwise undefined.
};

// The updates of linear layers that share an input, for generation. They stay apart from the base weights and
// in fp32, because a trained update is often smaller than the last bit of a 16-bit weight.
class PackedLora {
 public:
  // A layer's width on this rank, and its update if it has one. At least one must.
  using Part = std::pair<int64_t, std::optional<LoraUpdate>>;

  explicit PackedLora(std::span<const Part> parts);

  // The layers' results side by side, from their input and the base weights' results without any bias.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& base_result) const;

 private:
  std::optional<ops::PackedWeight> down_, up_;  // Those of all the layers: stacked, and along a diagonal.
  at::Tensor gains_, bias_;                     // Undefined if no layer has them.
};

}  // namespace shoal::nn
