#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <utility>

#include "shoal/core/layout/tensor_spec.h"

namespace shoal::ops {

// A weight as operations see it. Whoever holds the memory binds it, and may take the bytes away between uses.
// Operations keep a pointer to it until their backward has run.
class Parameter {
 public:
  explicit Parameter(layout::TensorSpec spec) : spec_(std::move(spec)) {}

  // Of someone else's leaf tensor, which stays the value: binding only moves its data. Its graphs may come at
  // any time, so `open_sink` is called before each use of the sink.
  Parameter(layout::TensorSpec spec, at::Tensor leaf, std::function<void()> open_sink)
      : spec_(std::move(spec)), value_(std::move(leaf)), open_sink_(std::move(open_sink)) {}

  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;

  const layout::TensorSpec& spec() const { return spec_; }
  bool trainable() const { return spec_.trainable; }

  // `gradient` is fp32, and undefined for a frozen parameter.
  void bind(const at::Tensor& value, const at::Tensor& gradient);

  // A leaf of the graph, so any ATen operation can use it too.
  const at::Tensor& value() const { return value_; }

  // Where an operation adds its gradient, with no copy and no rounding. Marks the parameter used.
  const at::Tensor& gradient_sink();

  // The value in fp32, for a plain form: what autograd derives for it goes to the sink.
  at::Tensor tracked_fp32();

  // Moves what other operations left in value().grad() to the sink.
  void collect_foreign_gradient();

  void mark_used() { used_ = true; }
  bool is_used() const { return used_; }

  // Whether a gradient has arrived since the last call.
  bool take_used() { return std::exchange(used_, false); }

 private:
  layout::TensorSpec spec_;
  at::Tensor value_;
  at::Tensor gradient_;
  std::function<void()> open_sink_;
  bool used_ = false;
};

}  // namespace shoal::ops
