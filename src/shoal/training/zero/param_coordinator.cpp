#include "shoal/training/zero/param_coordinator.h"

#include <ATen/core/grad_mode.h>

#include "shoal/backend/comm/numbers.h"
#include "shoal/backend/ops/markers.h"
#include "shoal/core/error.h"
#include "shoal/core/stopwatch.h"

namespace shoal::zero {
namespace {

constexpr size_t kRoot = 0;

}  // namespace

ParamCoordinator::ParamCoordinator(ShardedModel& model, bool prefetch)
    : model_(model), prefetch_(prefetch), states_(model.units().size()), stream_(model.world().is_async()) {
  for (size_t unit = 0; unit + 1 < states_.size(); ++unit) states_[unit].successor = unit + 1;
}

void ParamCoordinator::pre_forward(size_t unit) {
  const bool outermost = forward_.calls.empty();
  const bool recomputing = ops::in_backward();
  if (outermost && !recomputing) reset();
  const bool nested = states_[unit].in_use();
  ++states_[unit].entries;
  if (nested) return;

  if (outermost) forward_.entered = forward_.has_backward = std::vector<bool>(states_.size());
  const auto call = forward_.calls.emplace_back(std::make_shared<Call>(Call{unit, outermost}));
  forward_.entered[unit] = true;
  // Ranks may differ in calling units that the caller has gathered, so those must not affect prefetching.
  if (forward_.last_entered && !recomputing && !states_[unit].gathered_by_caller) {
    states_[*forward_.last_entered].successor = unit;
  }
  forward_.last_entered = unit;
  unshard(unit, recomputing ? std::nullopt : states_[unit].successor);
  if (!at::GradMode::is_enabled()) return;
  mark(call, &ParamCoordinator::post_backward);
  call->nodes_before = ops::nodes_made();
}

at::Tensor ParamCoordinator::post_forward(size_t unit) {
  ensure(states_[unit].entries > 0, "unit ", unit, " was not entered");
  --states_[unit].entries;
  if (states_[unit].in_use()) return {};
  ensure(!forward_.calls.empty() && forward_.calls.back()->unit == unit, "unit ", unit,
         " is not the one entered last");
  const std::shared_ptr<Call> call = forward_.calls.back();
  forward_.calls.pop_back();

  // Backward skips a frozen unit whose inputs need no gradients.
  call->has_backward =
      call->nodes_before > 0 && (trains(model_.units()[unit]) || ops::nodes_made() > call->nodes_before);
  if (call->has_backward) {
    call->earliest = !forward_.has_backward[unit];
    forward_.has_backward[unit] = true;
    call->next_in_backward = std::exchange(forward_.last_with_backward, unit);
    mark(call, &ParamCoordinator::pre_backward);
  }
  // Keep the weights if this unit's backward comes next, as it does for the root and after recomputation.
  if (!call->has_backward || !(unit == kRoot || ops::in_backward())) reshard(unit);
  if (!call->outermost) return {};

  Forward ended = std::exchange(forward_, {});
  call->entered = std::move(ended.entered);
  if (ops::in_backward()) return call->has_backward ? ended.token : at::Tensor();
  // Free any unit that was prefetched but did not run.
  for (size_t other = call->has_backward ? kRoot + 1 : kRoot; other < states_.size(); ++other) reshard(other);
  return call->has_backward ? ended.token : at::Tensor();
}

void ParamCoordinator::backward(const at::Tensor& token, ops::Tensors outputs, ops::Tensors gradients) {
  ensure(token.defined(), "backward needs a finished forward pass with gradients on");
  outputs.push_back(token);
  gradients.push_back(at::empty_like(token));
  ops::run_backward(outputs, gradients);
}

void ParamCoordinator::mark(const std::shared_ptr<Call>& call,
                            void (ParamCoordinator::*on_backward)(const Call&)) {
  forward_.token = ops::mark(forward_.token, [self = std::weak_ptr(self_), call, on_backward] {
    const std::shared_ptr<ParamCoordinator*> coordinator = self.lock();
    if (coordinator && call->has_backward) ((*coordinator)->*on_backward)(*call);
  });
}

void ParamCoordinator::pre_backward(const Call& call) {
  if (before_backward) before_backward();
  if (call.outermost && call.unit == kRoot) awaited_ = call.entered;
  states_[call.unit].in_backward = true;
  unshard(call.unit, call.next_in_backward);
  prepare_gradients(call.unit);
}

void ParamCoordinator::post_backward(const Call& call) {
  states_[call.unit].in_backward = false;
  reshard(call.unit);
  if (!model_.policy().keep_weights) {
    if (call.earliest) reduce(call.unit, last_micro_batch_);
  } else if (call.earliest && call.unit < awaited_.size()) {
    if (call.unit == kRoot) awaited_.assign(awaited_.size(), false);
    awaited_[call.unit] = false;
    reduce_in_order();
  }
  if (!call.outermost || std::ranges::any_of(states_, &State::in_backward)) return;
  finish_backward();
  if (call.unit == kRoot && last_micro_batch_ && after_last_backward) after_last_backward();
}

void ParamCoordinator::reduce_in_order() {
  while (!awaited_.empty()) {
    const size_t unit = awaited_.size() - 1;
    if (awaited_[unit] && trains(model_.units()[unit])) return;
    awaited_.pop_back();
    reduce(unit, last_micro_batch_);
  }
}

void ParamCoordinator::prepare_gradients(size_t unit) {
  State& state = states_[unit];
  if (state.gradients_prepared || !trains(model_.units()[unit])) return;
  state.gradients_prepared = state.incomplete = true;
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.prepare_gradients();
}

void ParamCoordinator::reduce(size_t unit, bool last_micro_batch) {
  if (!trains(model_.units()[unit])) return;
  finish_reduction();  // Reducing one unit at a time bounds the memory of unsharded gradients.
  prepare_gradients(unit);
  bool incomplete = false;
  for (FlatBuffer& buffer : model_.units()[unit]) {
    buffer.start_reduce(stream_, last_micro_batch);
    incomplete |= !last_micro_batch && buffer.trainable() && buffer.keeps_gradients();
  }
  reducing_ = unit;
  // Only now, since start_reduce collects autograd's gradients, which prepares the unit again.
  State& state = states_[unit];
  state.gradients_prepared = false;
  state.incomplete = incomplete;
  state.has_sums |= !state.incomplete;
}

void ParamCoordinator::complete_gradients() {
  wait();
  std::vector<int64_t> incomplete(states_.size());
  std::ranges::transform(states_, incomplete.begin(), &State::incomplete);
  comm::all_reduce_numbers<int64_t>(model_.world(), incomplete, comm::Reduction::Max, "late gradients");
  for (size_t unit = 0; unit < states_.size(); ++unit) {
    if (incomplete[unit] != 0) reduce(unit, true);
  }
  finish_reduction();
}

void ParamCoordinator::forget_gradients() {
  for (State& state : states_) state.gradients_prepared = state.incomplete = state.has_sums = false;
}

void ParamCoordinator::refresh_weights() {
  for (size_t unit = 0; unit < states_.size(); ++unit) {
    states_[unit].in_use() ? start_unshard(unit) : reshard(unit);
    for (FlatBuffer& buffer : model_.units()[unit]) {
      if (buffer.keeps_weights()) buffer.start_unshard(stream_);
    }
  }
  wait();
}

void ParamCoordinator::wait() {
  finish_reduction();
  for (FlatBuffer& buffer : model_.buffers()) buffer.finish_unshard();
}

void ParamCoordinator::reset() {
  forward_ = {};
  awaited_.clear();
  for (State& state : states_) {
    state.entries = 0;
    state.in_backward = false;
  }
}

void ParamCoordinator::start_unshard(size_t unit) {
  if (states_[unit].gathered_by_caller) return;
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.start_unshard(stream_);
}

void ParamCoordinator::unshard(size_t unit, std::optional<size_t> next) {
  start_unshard(unit);
  Stopwatch watch;
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.finish_unshard();
  waited_seconds_ += watch.lap();
  if (prefetch_ && next) start_unshard(*next);
}

void ParamCoordinator::reshard(size_t unit) {
  if (states_[unit].in_use()) return;
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.reshard();
}

void ParamCoordinator::finish_reduction() {
  if (!reducing_) return;
  Stopwatch watch;
  for (FlatBuffer& buffer : model_.units()[*std::exchange(reducing_, std::nullopt)]) buffer.finish_reduce();
  waited_seconds_ += watch.lap();
}

void ParamCoordinator::finish_backward() {
  finish_reduction();
  for (size_t unit = 0; unit < states_.size(); ++unit) reshard(unit);
}

}  // namespace shoal::zero
