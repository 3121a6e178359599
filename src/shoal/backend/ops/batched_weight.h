#pragma once

#include "shoal/backend/ops/packed_weight.h"

namespace shoal::ops {

// Frozen matrices [outputs, inputs], one for each attention head, that generation multiplies all at once as
// torch.bmm does. Copies of the object share their storage.
class BatchedWeight {
 public:
  BatchedWeight(int64_t heads, int64_t outputs, int64_t inputs, const WeightFormat& format);

  // Fills one head's matrix with values of any dtype, which may be a transposed view.
  void set_head(int64_t head, const at::Tensor& values);

  // Maps fp32 [tokens, heads, inputs] to [tokens, heads, outputs], with the promises of ops::linear.
  at::Tensor multiply(const at::Tensor& x) const;

 private:
  int64_t heads_, outputs_;
  int64_t padded_outputs_;  // Each head starts on a panel of the CPU's kernels.
  PackedWeight rows_;
};

}  // namespace shoal::ops
