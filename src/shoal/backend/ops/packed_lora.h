#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <utility>

#include "shoal/backend/kernels/cpu/lora.h"
#include "shoal/core/layout/range.h"

namespace shoal::ops {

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

  // Consecutive rows of a batch, and their adapter's updates.
  struct Run {
    const PackedLora* lora;
    layout::Range rows;
  };

  explicit PackedLora(std::span<const Part> parts);

  // Updates those rows of `output` in place. It holds the base weights' products with fp32 x side by side,
  // without any bias. On the CPU all the runs take one kernel, and a row's result depends on no other row.
  static void apply(std::span<const Run> runs, const at::Tensor& x, const at::Tensor& output);

 private:
  void pack_panels(std::span<const Part> parts, const at::Tensor& down);
  void apply_plain(const at::Tensor& x, const at::Tensor& output) const;

  at::Tensor gains_, bias_;  // Undefined if no layer has them.
  at::Tensor down_, up_;     // The plain form's factors: stacked, and block-diagonal.
  at::Tensor panels_;        // With the CPU's kernels, all the factors in the order that they are read.
  kernels::Lora packed_{};   // Points into those tensors.
};

}  // namespace shoal::ops
