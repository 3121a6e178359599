#include "shoal/training/interop/gradients.h"

#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/error.h"
#include "shoal/training/zero/gather_full.h"

namespace shoal::interop {
namespace {

bool has_foreign_gradient(const zero::ParamShard& shard) {
  return shard.spec().trainable && shard.parameter().value().grad().defined();
}

}  // namespace

Gradients::Gradients(engine::TrainEngine& engine)
    : engine_(engine),
      model_(engine.model()),
      coordinator_(engine.coordinator()),
      generations_(model_.param_shards().size()) {
  coordinator_.before_backward = [this] { begin_backward(); };
  coordinator_.after_last_backward = [this] { agree_on_used(); };
}

void Gradients::set_divisor(double divisor) {
  if (divisor == next_divisor_) return;
  collect();
  next_divisor_ = divisor;
}

void Gradients::begin_backward() {
  write_back();
  adopt_divisor();
  has_sums_ = visible_ = true;
  agreed_ = false;
  dropped_.clear();
}

// Only a step that mixes both kinds of backward has sums to convert.
void Gradients::adopt_divisor() {
  const double ratio = next_divisor_ / divisor_;
  divisor_ = next_divisor_;
  if (ratio == 1 || !has_sums_) return;
  coordinator_.wait();
  for (const zero::ParamShard& shard : model_.param_shards()) {
    shard.change_gradient([&](const at::Tensor& sums) { sums.mul_(ratio); });
  }
}

void Gradients::collect() {
  const at::NoGradGuard no_graph;
  for (const zero::ParamShard& shard : model_.param_shards()) {
    if (!has_foreign_gradient(shard)) continue;
    coordinator_.wait();
    begin_backward();
    shard.parameter().collect_foreign_gradient();
  }
}

void Gradients::complete() {
  write_back();
  collect();
  coordinator_.complete_gradients();
}

void Gradients::end_micro_batch() {
  write_back();
  collect();
  visible_ = false;
}

void Gradients::forget() {
  has_sums_ = visible_ = false;
  gathered_.clear();
  assigned_.clear();
  maybe_unused_.clear();
  for (int64_t& generation : generations_) ++generation;
}

void Gradients::agree_on_used() {
  std::vector<int64_t> used;
  for (const zero::ParamShard& shard : model_.param_shards()) {
    used.push_back(shard.parameter().is_used() || has_foreign_gradient(shard) ? 1 : 0);
  }
  comm::all_reduce_numbers<int64_t>(model_.world(), used, comm::Reduction::Max, "the end of a backward");
  for (const zero::ParamShard& shard : model_.param_shards()) {
    if (used[model_.index_of(shard)] != 0) shard.parameter().mark_used();
  }
  agreed_ = true;
}

bool Gradients::is_visible(const zero::ParamShard& shard) const {
  if (has_foreign_gradient(shard) || assigned_.contains(&shard)) return true;
  if (!visible_ || dropped_.contains(&shard)) return false;
  // Every rank must give the same answer, or only some would go on to gather the gradient.
  const bool others_may_have_it =
      !agreed_ && model_.world().size() > 1 && shard.parameter().value().requires_grad();
  return shard.parameter().is_used() || others_may_have_it;
}

at::Tensor Gradients::assigned(const zero::ParamShard& shard) const {
  const auto found = assigned_.find(&shard);
  return found == assigned_.end() ? at::Tensor() : found->second;
}

at::Tensor Gradients::full_gradient(const zero::ParamShard& shard) {
  const at::NoGradGuard no_graph;
  require(model_.policy().mesh.size(shard.key().split) == 1, "the .grad of ", shard.spec().name,
          " cannot be used under tensor parallelism; use gradient_clipping, or utils.safe_get_full_grad and "
          "safe_set_full_grad");
  // A copy that the script no longer refers to is given up, so a loop over all gradients holds only one.
  std::erase_if(gathered_, [&](const auto& copy) {
    const bool is_unused = copy.second.storage().use_count() == 1;
    if (is_unused || copy.first == &shard) keep_edits(*copy.first, copy.second);
    return is_unused;
  });
  collect();
  coordinator_.wait();
  const size_t unit = model_.unit_of(shard);
  at::Tensor whole;
  if (!shard.is_sharded() && agreed_ && coordinator_.has_complete_gradients(unit)) {
    whole = shard.read(zero::kGradient, shard.range()).view(shard.spec().shape);
  } else {
    if (!coordinator_.has_gradients(unit)) coordinator_.prepare_gradients(unit);
    coordinator_.complete_gradients();
    whole = zero::gather_full_tensor(model_, shard, zero::kGradient);
  }
  return gathered_.try_emplace(&shard, whole.div_(factor())).first->second.detach();
}

// A value that has not been edited keeps its bits, so that reading a gradient changes nothing.
void Gradients::keep_edits(const zero::ParamShard& shard, const at::Tensor& whole) {
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    const at::Tensor sums = shard.read(zero::kGradient, chunk);
    const at::Tensor values = whole.view(-1).slice(0, chunk.begin, chunk.end);
    const at::Tensor unchanged = sums.div(factor()) == values;
    if (unchanged.all().item<bool>()) continue;
    shard.write(zero::kGradient, chunk, at::where(unchanged, sums, values * factor()));
    shard.parameter().mark_used();
  }
}

void Gradients::assign(const zero::ParamShard& shard, const at::Tensor& values) {
  if (!values.defined()) return is_visible(shard) ? drop(shard) : void();
  require(model_.policy().mesh.size(shard.key().split) == 1, "the .grad of ", shard.spec().name,
          " cannot be assigned under tensor parallelism; use utils.safe_set_full_grad");
  require(values.sizes() == at::IntArrayRef(shard.spec().shape), shard.spec().name, " has the shape ",
          at::IntArrayRef(shard.spec().shape), ", but was assigned a .grad of the shape ", values.sizes());
  const auto copy = gathered_.find(&shard);
  if (copy != gathered_.end() && values.is_set_to(copy->second)) return;  // As after `p.grad *= 2`.
  const bool is_used = shard.parameter().is_used() || has_foreign_gradient(shard);
  const bool maybe_unused =
      assigned_.contains(&shard) ? maybe_unused_.contains(&shard) : !is_used && is_visible(shard);
  drop(shard);
  assigned_[&shard] = values;
  if (maybe_unused) maybe_unused_.insert(&shard);
}

void Gradients::drop(const zero::ParamShard& shard) {
  const at::NoGradGuard no_graph;
  coordinator_.wait();
  shard.change_gradient([](const at::Tensor& sums) { sums.zero_(); });
  shard.parameter().value().mutable_grad().reset();
  shard.parameter().take_used();
  gathered_.erase(&shard);
  assigned_.erase(&shard);
  maybe_unused_.erase(&shard);
  dropped_.insert(&shard);
  ++generations_[model_.index_of(shard)];
}

void Gradients::write_back() {
  if (gathered_.empty() && assigned_.empty()) return;
  const at::NoGradGuard no_graph;
  coordinator_.wait();
  for (const auto& [shard, whole] : std::exchange(gathered_, {})) keep_edits(*shard, whole);
  for (const auto& [shard, values] : std::exchange(assigned_, {})) {
    has_sums_ = true;
    shard->parameter().gradient_sink().add_(values.to(accelerator::device()),
                                            factor() / model_.world().size());
    // In plain torch the gradient may have been None, so handing its zeros back must not cause an update.
    if (maybe_unused_.erase(shard) != 0 && !values.any().item<bool>()) shard->parameter().take_used();
  }
}

}  // namespace shoal::interop
