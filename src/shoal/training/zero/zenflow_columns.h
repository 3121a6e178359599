#pragma once

#include <span>
#include <vector>

#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/param_shard.h"

// ZenFlow selects columns. A column is all the weights that multiply one input feature, in a matrix or in a
// stack of matrices. Columns are numbered as in the unsplit tensor, and ranges are flat, in this rank's
// share.
namespace shoal::zero {

int64_t count_columns(const layout::TensorSpec& spec);

// Each column's sum of absolute values over the given ranges of `values`, in fp64 on their device. `values`
// starts at element `first` of the share.
at::Tensor column_sums(const layout::TensorSpec& spec, const at::Tensor& values, int64_t first,
                       std::span<const layout::Range> runs);

// The ascending indices of the chosen columns' elements, from the start of `range`, as int64 on the host.
at::Tensor indices_of_columns(const layout::TensorSpec& spec, layout::Range range,
                              const std::vector<bool>& chosen);

// ZenFlow's selective optimizer, which updates the elements of one shard that lie in important columns. It
// keeps their master weights and moments packed on the device. While they are packed, the shard's own buffers
// hold stale values for them.
class SelectiveOptimizer {
 public:
  SelectiveOptimizer(ParamShard& shard, bool offload_moments)
      : shard_(&shard), offload_moments_(offload_moments) {}

  // Sets the important columns. The values must not be packed.
  void choose(const std::vector<bool>& columns);

  // Gather the values from the shard's buffers, or scatter them back. Both are idempotent.
  void pack();
  void unpack();

  // Multiplies each moment by its factor.
  void rescale(std::span<const double> factors);

  // Selects the important elements of `values`, a tensor of the shard's size on the device.
  at::Tensor pick(const at::Tensor& values) const { return values.index_select(0, indices_); }

  // Updates the packed values from a gradient that pick() returned, and copies them to the weight.
  void update(const optim::Rule& rule, const at::Tensor& gradient, float gradient_scale);

  // Writes the packed master weights into the shard's weight.
  void copy_to_weight();

 private:
  at::Tensor moment(size_t index) const;
  void keep_moment(size_t index, const at::Tensor& values);

  ParamShard* shard_;
  bool offload_moments_;
  at::Tensor indices_;
  optim::Values values_;  // Undefined unless packed.
};

}  // namespace shoal::zero
