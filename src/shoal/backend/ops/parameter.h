#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <utility>

#include "shoal/core/layout/tensor_spec.h"

namespace shoal::ops {

// A model parameter as operations see it. It owns no memory: ZeRO binds it to its buffers, and may release
// them between uses. Operations keep a pointer to it until their backward has run.
class Parameter {
 public:
  explicit Parameter(layout::TensorSpec spec) : spec_(std::move(spec)) {}

  // Wraps a leaf tensor that the user owns, such as a torch.nn.Parameter. Binding only replaces that tensor's
  // data. Its backward may run at any time, so `open_sink` is called before each use of the gradient buffer.
  Parameter(layout::TensorSpec spec, at::Tensor leaf, std::function<void()> open_sink)
      : spec_(std::move(spec)), value_(std::move(leaf)), open_sink_(std::move(open_sink)) {}

  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;

  const layout::TensorSpec& spec() const { return spec_; }
  bool trainable() const { return spec_.trainable; }

  // `gradient` is fp32, and undefined for a frozen parameter.
  void bind(const at::Tensor& value, const at::Tensor& gradient);

  // The value is a leaf of the autograd graph, so any ATen operation can use it too.
  const at::Tensor& value() const { return value_; }

  // The fp32 buffer that operations add their gradient to directly, with no copy or rounding. Calling this
  // marks the parameter as used.
  const at::Tensor& gradient_sink();

  // The value in fp32, for use in ATen operations. The gradient that autograd derives goes to the buffer.
  at::Tensor tracked_fp32();

  // Moves any gradient that ATen operations left in value().grad() to the buffer.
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
