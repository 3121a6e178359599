#include "shoal/backend/ops/linear.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/matmul.h"

namespace shoal::ops {

at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias) {
  // [outputs, inputs]. The view is made at each use, because ZeRO may release and regather the weight.
  const auto matrix = [&weight] {
    return weight.spec().transposed ? weight.value().detach().t() : weight.value().detach();
  };
  Tensors inputs = {x, weight.value()};
  const at::Tensor out = at::empty({x.size(0), matrix().size(0)}, x.options());
  if (bias != nullptr) {
    inputs.push_back(bias->value());
    out.copy_(bias->value().detach());
  }
  matmul_into(out, x, matrix().t(), {.accumulate = bias != nullptr});

  const Recipe kept_x = weight.trainable() ? keep_for_backward(x) : nullptr;
  const bool x_needs_gradient = x.requires_grad();
  return attach_backward(out, inputs, [=, &weight](const at::Tensor& gradient) -> Tensors {
    if (weight.trainable() && weight.spec().transposed) {
      matmul_into(weight.gradient_sink(), kept_x().t(), gradient, {.accumulate = true});
    } else if (weight.trainable()) {
      matmul_into(weight.gradient_sink(), gradient.t(), kept_x(), {.accumulate = true});
    }
    if (bias != nullptr && bias->trainable()) bias->gradient_sink().add_(gradient.sum(0, false, at::kFloat));
    return {x_needs_gradient ? ops::matmul(gradient, matrix()) : at::Tensor()};
  });
}

}  // namespace shoal::ops
