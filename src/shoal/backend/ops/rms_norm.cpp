#include "shoal/backend/ops/rms_norm.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain_norm(const at::Tensor& x, Parameter& weight, float epsilon) {
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor normed = wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
  return (normed * weight.tracked_fp32()).to(x.scalar_type());
}

at::Tensor normalize(const at::Tensor& x, const at::Tensor& weight, float epsilon) {
  at::Tensor out = at::empty_like(x);
  accelerator::kernels_for(x)->rms_norm(matrix_of(x), array_of(weight), epsilon, matrix_of(out));
  return out;
}

at::Tensor tuned_norm(const at::Tensor& x, Parameter& weight, float epsilon) {
  const auto backward = [=, &weight](const at::Tensor& gradient) -> Tensors {
    const at::Tensor x_gradient = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm_backward(
        matrix_of(x), array_of(weight.value()), epsilon, matrix_of(gradient), matrix_of(x_gradient),
        weight.trainable() ? weight.gradient_sink().data_ptr<float>() : nullptr);
    return {x_gradient};
  };
  return attach_backward(normalize(x, weight.value(), epsilon), {x, weight.value()}, backward,
                         [=, &weight] { return normalize(x, weight.value(), epsilon); });
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon) {
  const at::Tensor runs = x.contiguous().view({-1, weight.spec().elements()});
  const at::Tensor out =
      (accelerator::kernels_for(x) != nullptr ? tuned_norm : plain_norm)(runs, weight, epsilon);
  return out.sizes() == x.sizes() ? out : out.view_as(x);  // A view would hide its recipe.
}

}  // namespace shoal::ops
