#include "shoal/training/zero/selective_optimizer.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/training/zero/zenflow_columns.h"

namespace shoal::zero {

void SelectiveOptimizer::choose(const std::vector<bool>& columns) {
  indices_ = accelerator::upload(indices_of_columns(shard_->spec(), shard_->range(), columns));
}

void SelectiveOptimizer::pack() {
  if (values_.master.defined()) return;
  const at::Tensor places = indices_.cpu();
  const auto fetch = [&](ModelState state) {
    return accelerator::upload(shard_->buffer(state).memory().index_select(0, places));
  };
  values_ = {fetch(kMaster), std::vector<at::Tensor>(shard_->rule_states())};
  for (size_t i = 0; i < values_.state.size(); ++i) keep_moment(i, fetch(optimizer_state(i)));
}

void SelectiveOptimizer::unpack() {
  if (!values_.master.defined()) return;
  const at::Tensor places = indices_.cpu();
  shard_->buffer(kMaster).memory().index_copy_(0, places, values_.master.cpu());
  for (size_t i = 0; i < values_.state.size(); ++i) {
    shard_->buffer(optimizer_state(i)).memory().index_copy_(0, places, moment(i).cpu());
  }
  values_ = {};
}

// Offloaded moments are only ever copied on the device's stream, so the host need not synchronize.
at::Tensor SelectiveOptimizer::moment(size_t index) const {
  return values_.state[index].to(accelerator::device(), at::kFloat, /*non_blocking=*/true);
}

void SelectiveOptimizer::keep_moment(size_t index, const at::Tensor& values) {
  at::Tensor& kept = values_.state[index];
  if (!offload_moments_ || values.is_cpu()) {
    kept = values;
    return;
  }
  if (!kept.defined()) kept = at::empty(values.sizes(), at::dtype(at::kFloat).pinned_memory(true));
  kept.copy_(values, /*non_blocking=*/true);
}

void SelectiveOptimizer::rescale(std::span<const double> factors) {
  pack();
  for (size_t i = 0; i < values_.state.size(); ++i) keep_moment(i, moment(i).mul_(factors[i]));
}

void SelectiveOptimizer::update(const optim::Rule& rule, const at::Tensor& gradient, float gradient_scale) {
  pack();
  if (indices_.numel() == 0) return;
  optim::Values values{.master = values_.master};
  for (size_t i = 0; i < values_.state.size(); ++i) values.state.push_back(moment(i));
  optim::apply_formula(rule.formula, gradient_scale, {gradient, values, values});
  for (size_t i = 0; i < values.state.size(); ++i) keep_moment(i, values.state[i]);
  copy_to_weight();
}

void SelectiveOptimizer::copy_to_weight() {
  const at::Tensor& weight = shard_->buffer(kWeight).memory();
  weight.index_copy_(0, indices_.to(weight.device()), values_.master.to(weight.options()));
}

}  // namespace shoal::zero
