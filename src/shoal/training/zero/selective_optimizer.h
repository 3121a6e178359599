#pragma once

#include <vector>

#include "shoal/training/optim/elementwise.h"
#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/param_shard.h"

namespace shoal::zero {

// The elements of one piece that lie in ZenFlow's important columns. Their masters and moments are packed on
// the device, and are newer than those in the piece's stores until they are put back.
class SelectiveOptimizer {
 public:
  SelectiveOptimizer(ParamShard& shard, bool offload_moments)
      : shard_(&shard), offload_moments_(offload_moments) {}

  // Only while they are put back.
  void choose(const std::vector<bool>& columns);

  // Neither does anything if it is already so.
  void pack();
  void unpack();

  // Multiplies each moment by its factor.
  void rescale(std::span<const double> factors);

  // These elements of values that are the piece's size, on the device.
  at::Tensor pick(const at::Tensor& values) const { return values.index_select(0, indices_); }

  // Updates them from what pick() gave, and shows them.
  void update(const optim::Rule& rule, const at::Tensor& gradient, float gradient_scale);

  // Writes them into the piece's weight.
  void copy_to_weight();

 private:
  at::Tensor moment(size_t index) const;
  void keep_moment(size_t index, const at::Tensor& values);

  ParamShard* shard_;
  bool offload_moments_;
  at::Tensor indices_;
  optim::Values values_;  // Undefined while they are put back.
};

}  // namespace shoal::zero
