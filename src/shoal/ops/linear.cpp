#include "shoal/ops/linear.h"

#include "shoal/ops/autograd.h"
#include "shoal/ops/matmul.h"

namespace shoal::ops {

at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias, int64_t slab) {
  // [outputs, inputs] of the value or the gradient. Taken anew at each use, since their bytes come and go.
  const auto matrix = [slab, transposed = weight.spec().transposed](const at::Tensor& stored) {
    const at::Tensor picked = stored.dim() == 3 ? stored.detach()[slab] : stored.detach();
    return transposed ? picked.t() : picked;
  };
  Tensors inputs = {x, weight.value()};
  const at::Tensor out = at::empty({x.size(0), matrix(weight.value()).size(0)}, x.options());
  if (bias != nullptr) {
    inputs.push_back(bias->value());
    out.copy_(bias->value().detach());
  }
  matmul_into(out, x, matrix(weight.value()).t(), {.accumulate = bias != nullptr});

  const at::Tensor kept_x = weight.trainable() ? x : at::Tensor();
  const bool x_needs_gradient = x.requires_grad();
  return attach_backward(out, inputs, [=, &weight](const at::Tensor& gradient) -> Tensors {
    if (weight.trainable() && weight.spec().transposed) {
      matmul_into(matrix(weight.gradient_sink()).t(), kept_x.t(), gradient, {.accumulate = true});
    } else if (weight.trainable()) {
      matmul_into(matrix(weight.gradient_sink()), gradient.t(), kept_x, {.accumulate = true});
    }
    if (bias != nullptr && bias->trainable()) bias->gradient_sink().add_(gradient.sum(0, false, at::kFloat));
    return {x_needs_gradient ? ops::matmul(gradient, matrix(weight.value())) : at::Tensor()};
  });
}

}  // namespace shoal::ops
