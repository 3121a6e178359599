#include "shoal/ops/linear.h"

#include "shoal/ops/autograd.h"
#include "shoal/ops/matmul.h"

namespace shoal::ops {

at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias) {
  Tensors inputs = {x, weight.value()};
  const at::Tensor out = at::empty({x.size(0), weight.spec().shape[0]}, x.options());
  if (bias != nullptr) {
    inputs.push_back(bias->value());
    out.copy_(bias->value().detach());
  }
  matmul_into(out, x, weight.value().detach().t(), {.accumulate = bias != nullptr});

  const at::Tensor kept_x = weight.trainable() ? x : at::Tensor();
  const bool x_needs_gradient = x.requires_grad();
  return attach_backward(out, inputs, [=, &weight](const at::Tensor& gradient) -> Tensors {
    if (weight.trainable()) matmul_into(weight.gradient_sink(), gradient.t(), kept_x, {.accumulate = true});
    if (bias != nullptr && bias->trainable()) bias->gradient_sink().add_(gradient.sum(0, false, at::kFloat));
    return {x_needs_gradient ? ops::matmul(gradient, weight.value()) : at::Tensor()};
  });
}

}  // namespace shoal::ops
