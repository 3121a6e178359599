#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// A router's choice of experts for each token. Both tensors are contiguous [tokens, experts per token].
struct Routing {
  at::Tensor experts;  // int64
  at::Tensor weights;  // fp32
};

// Sorts a batch's (token, expert) pairs into one group for each expert, and multiplies rows that are in that
// order. If the device has grouped GEMM, the groups' sizes never reach the host. Otherwise they are copied to
// it once.
class ExpertGroups {
 public:
  ExpertGroups(const Routing& routing, int64_t experts);

  // spread copies each token's row to its pairs, and combine sums each token's pairs with the routing
  // weights. On the CPU, that sum has the bits of mix_experts.
  at::Tensor spread(const at::Tensor& x) const;
  at::Tensor combine(const at::Tensor& rows) const;

  // The form of combine for experts with an adapter, in fp32. On any device, a token's sum does not depend on
  // the other tokens.
  at::Tensor combine_in_order(const at::Tensor& rows) const;

  // Returns each group's rows. The first call synchronizes with the device.
  Tensors split(const at::Tensor& rows) const;

  // Multiplies each group's rows by the transpose of its expert's [outputs, inputs] matrix, without autograd.
  at::Tensor multiply(const at::Tensor& rows, const Tensors& matrices, const Product& product = {}) const;

  // The differentiable form. `weights` is one parameter for each expert, or a single stacked one, and may be
  // stored transposed. An expert without rows gets a zero gradient, so the optimizer updates it like the
  // others.
  at::Tensor linear(const at::Tensor& rows, const std::vector<Parameter*>& weights,
                    const ForwardOptions& options = {}) const;

  // Adds to each group's rows its expert's row of the fp32 `bias` [experts, outputs]. It is differentiable.
  at::Tensor add_bias(const at::Tensor& rows, const at::Tensor& bias) const;

 private:
  // Returns the rows as [tokens, experts per token, width].
  at::Tensor by_token(const at::Tensor& rows) const;

  // Adds each group's leftᵀ right to its expert's gradient.
  void add_weight_gradients(const at::Tensor& left, const at::Tensor& right,
                            const std::vector<Parameter*>& weights) const;

  at::Tensor weights_;
  at::Tensor order_;                                  // Each row's index in the flattened routing.
  at::Tensor rows_of_pairs_;                          // The inverse permutation.
  at::Tensor experts_;                                // The expert of each row.
  at::Tensor sizes_, ends_;                           // Each group's size (int64) and end (int32).
  std::shared_ptr<std::vector<int64_t>> host_sizes_;  // Filled on first use, and shared by copies.
};

}  // namespace shoal::ops
