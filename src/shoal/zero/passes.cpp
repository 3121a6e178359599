#include "shoal/zero/passes.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/base/stopwatch.h"

namespace shoal::zero {

Passes::Passes(ShardedModel& model, bool prefetch)
    : model_(model),
      prefetch_(prefetch),
      successors_(model.units().size()),
      stream_(model.world().only_queues()) {
  for (size_t unit = 0; unit + 1 < successors_.size(); ++unit) successors_[unit] = unit + 1;
}

ops::Tensors Passes::enter(size_t unit, ops::Tensors inputs) {
  const bool outermost = entered_.empty();
  if (last_entered_) successors_[*last_entered_] = unit;
  last_entered_ = unit;
  gather(unit, successors_[unit]);

  ShardedModel::Unit& buffers = model_.units()[unit];
  const bool has_backward =
      at::GradMode::is_enabled() &&
      (outermost || trains(buffers) || std::any_of(inputs.begin(), inputs.end(), [](const at::Tensor& input) {
         return input.requires_grad();
       }));
  entered_.push_back({unit, has_backward});
  if (!has_backward) return inputs;
  if (outermost) {
    chain_ = ops::make_anchor();
    for (FlatBuffer& buffer : buffers) buffer.open_gradients();
  }
  // Autograd runs later nodes first, so by the time it gets here the unit's own gradients are complete.
  return mark_boundary(std::move(inputs), [this, unit] { end_backward(unit); });
}

ops::Tensors Passes::leave(size_t unit, ops::Tensors outputs) {
  ensure(!entered_.empty() && entered_.back().unit == unit, "unit ", unit, " is not the one entered last");
  const bool has_backward = entered_.back().has_backward;
  entered_.pop_back();
  if (!entered_.empty()) {
    release(unit);
  } else if (!has_backward) {
    end_pass();
  }
  if (!has_backward) return outputs;
  awaiting_backward_.push_back(unit);
  return mark_boundary(std::move(outputs), [this, unit] { begin_backward(unit); });
}

void Passes::backward(ops::Tensors outputs, ops::Tensors gradients, bool last_micro_batch) {
  ensure(entered_.empty() && chain_.defined(), "backward needs a finished forward pass with gradients on");
  last_micro_batch_ = last_micro_batch;
  gradients.push_back(at::empty_like(chain_));
  outputs.push_back(std::exchange(chain_, at::Tensor()));
  ops::run_backward(outputs, gradients);
  end_pass();
}

ops::Tensors Passes::mark_boundary(ops::Tensors tensors, std::function<void()> on_backward) {
  std::vector<at::Tensor*> marked = {&chain_};
  for (at::Tensor& tensor : tensors) {
    if (tensor.requires_grad()) marked.push_back(&tensor);
  }
  ops::Tensors crossing;
  for (const at::Tensor* tensor : marked) crossing.push_back(*tensor);
  crossing = ops::attach_backward(crossing, crossing,
                                  [hook = std::move(on_backward)](const ops::Tensors& gradients) {
                                    hook();
                                    return gradients;
                                  });
  for (size_t i = 0; i < marked.size(); ++i) *marked[i] = crossing[i];
  return tensors;
}

void Passes::gather(size_t unit, std::optional<size_t> next) {
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.start_gather(stream_);
  Stopwatch wait;
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.finish_gather();
  waited_seconds_ += wait.lap();
  if (!prefetch_ || !next) return;
  for (FlatBuffer& buffer : model_.units()[*next]) buffer.start_gather(stream_);
}

void Passes::begin_backward(size_t unit) {
  awaiting_backward_.pop_back();
  gather(unit, awaiting_backward_.empty() ? std::nullopt : std::optional(awaiting_backward_.back()));
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.open_gradients();
}

void Passes::end_backward(size_t unit) {
  // A unit that was called twice is reduced once, after its earlier call.
  if (std::find(awaiting_backward_.begin(), awaiting_backward_.end(), unit) != awaiting_backward_.end()) {
    return;
  }
  release(unit);
  finish_reductions();  // One unit in flight at most, which bounds the whole gradients alive.
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.start_reduce(stream_, last_micro_batch_);
  reducing_ = unit;
}

void Passes::release(size_t unit) {
  for (FlatBuffer& buffer : model_.units()[unit]) buffer.release_weights();
}

void Passes::finish_reductions() {
  if (!reducing_) return;
  Stopwatch wait;
  for (FlatBuffer& buffer : model_.units()[*std::exchange(reducing_, std::nullopt)]) buffer.finish_reduce();
  waited_seconds_ += wait.lap();
}

void Passes::end_pass() {
  finish_reductions();
  for (size_t unit = 0; unit < model_.units().size(); ++unit)
    release(unit);  // A prefetch may have guessed wrong.
  last_entered_.reset();
}

}  // namespace shoal::zero
