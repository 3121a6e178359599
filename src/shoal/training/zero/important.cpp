#include "shoal/training/zero/important.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/training/zero/columns.h"

namespace shoal::zero {

void ImportantValues::choose(const std::vector<bool>& columns) {
  places_ = accelerator::upload(places_of_columns(piece_->spec(), piece_->range(), columns));
}

void ImportantValues::take_out() {
  if (values_.master.defined()) return;
  const at::Tensor places = places_.cpu();
  const auto fetch = [&](Field field) {
    return accelerator::upload(piece_->store(field).memory().index_select(0, places));
  };
  values_ = {fetch(kMaster), std::vector<at::Tensor>(piece_->rule_states())};
  for (size_t i = 0; i < values_.state.size(); ++i) keep_moment(i, fetch(state_field(i)));
}

void ImportantValues::put_back() {
  if (!values_.master.defined()) return;
  const at::Tensor places = places_.cpu();
  piece_->store(kMaster).memory().index_copy_(0, places, values_.master.cpu());
  for (size_t i = 0; i < values_.state.size(); ++i) {
    piece_->store(state_field(i)).memory().index_copy_(0, places, moment(i).cpu());
  }
  values_ = {};
}

// Only the device's queue touches moments that rest on the host, so nothing has to wait for it.
at::Tensor ImportantValues::moment(size_t index) const {
  return values_.state[index].to(accelerator::device(), at::kFloat, /*non_blocking=*/true);
}

void ImportantValues::keep_moment(size_t index, const at::Tensor& values) {
  at::Tensor& kept = values_.state[index];
  if (!offload_moments_ || values.is_cpu()) {
    kept = values;
    return;
  }
  if (!kept.defined()) kept = at::empty(values.sizes(), at::dtype(at::kFloat).pinned_memory(true));
  kept.copy_(values, /*non_blocking=*/true);
}

void ImportantValues::rescale(std::span<const double> factors) {
  take_out();
  for (size_t i = 0; i < values_.state.size(); ++i) keep_moment(i, moment(i).mul_(factors[i]));
}

void ImportantValues::update(const optim::Rule& rule, const at::Tensor& gradient, float gradient_scale) {
  take_out();
  if (places_.numel() == 0) return;
  optim::Values values{.master = values_.master};
  for (size_t i = 0; i < values_.state.size(); ++i) values.state.push_back(moment(i));
  optim::apply_formula(rule.formula, gradient_scale, {gradient, values, values});
  for (size_t i = 0; i < values.state.size(); ++i) keep_moment(i, values.state[i]);
  show();
}

void ImportantValues::show() {
  const at::Tensor& weight = piece_->store(kWeight).memory();
  weight.index_copy_(0, places_.to(weight.device()), values_.master.to(weight.options()));
}

}  // namespace shoal::zero
