#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/parameter.h"
#include "shoal/backend/ops/routing.h"

namespace shoal::ops {

// A pass's pairs of token and expert, sorted by expert, and the products on rows in that order. Where the
// device has grouped products, the host never learns the groups' sizes. Elsewhere it waits for them once.
class ExpertGroups {
 public:
  ExpertGroups(const Routing& routing, int64_t experts);

  // From a row for each token to a row for each pair, and back to the tokens' weighted sums.
  at::Tensor spread(const at::Tensor& x) const;
  at::Tensor combine(const at::Tensor& rows) const;

  // Each group's rows. The first call waits for the device.
  Tensors split(const at::Tensor& rows) const;

  // Each group's rows times the transpose of its expert's [outputs, inputs] matrix, with no graph.
  at::Tensor multiply(const at::Tensor& rows, const Tensors& matrices) const;

  // The same with gradients, for a parameter for each expert or a single stack. An expert without rows gets a
  // zero gradient, so it is updated like the rest.
  at::Tensor linear(const at::Tensor& rows, const std::vector<Parameter*>& weights) const;

 private:
  void add_weight_gradients(const at::Tensor& gradient, const at::Tensor& rows,
                            const std::vector<Parameter*>& weights) const;

  at::Tensor weights_;
  at::Tensor order_;                                  // Each row's pair, as a place in the flat routing.
  at::Tensor rows_of_pairs_;                          // Its inverse.
  at::Tensor experts_;                                // Of each row.
  at::Tensor sizes_, ends_;                           // Of each group: int64 and int32.
  std::shared_ptr<std::vector<int64_t>> host_sizes_;  // Filled when first needed, for all copies.
};

}  // namespace shoal::ops
