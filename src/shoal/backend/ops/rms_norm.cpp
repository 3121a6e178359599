#include "shoal/backend/ops/rms_norm.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

// The 1 is added in fp32, as in transformers. In 16 bits it would round away most of a small weight.
at::Tensor norm_factors(const at::Tensor& weight, bool zero_centered) {
  return zero_centered ? weight.to(at::kFloat) + 1 : weight;
}

at::Tensor plain_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered) {
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor normed = wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
  return (normed * norm_factors(weight.tracked_fp32(), zero_centered)).to(x.scalar_type());
}

at::Tensor tuned_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered) {
  const auto forward = [=, &weight] {
    const at::Tensor factors = norm_factors(weight.value(), zero_centered);
    at::Tensor out = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm(matrix_of(x), array_of(factors), epsilon, matrix_of(out));
    return out;
  };
  const auto backward = [=, &weight](const at::Tensor& gradient) -> Tensors {
    const at::Tensor factors = norm_factors(weight.value(), zero_centered);
    const at::Tensor x_gradient = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm_backward(
        matrix_of(x), array_of(factors), epsilon, matrix_of(gradient), matrix_of(x_gradient),
        weight.trainable() ? weight.gradient_sink().data_ptr<float>() : nullptr);
    return {x_gradient};
  };
  return attach_backward(forward(), {x, weight.value()}, backward, forward);
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered) {
  const at::Tensor rows = x.contiguous().view({-1, weight.spec().elements()});
  const at::Tensor out = (accelerator::kernels_for(x) != nullptr ? tuned_norm : plain_norm)(
      rows, weight, epsilon, zero_centered);
  // keep_for_backward cannot see through a view, so there is none unless the shape needs it.
  return out.sizes() == x.sizes() ? out : out.view_as(x);
}

}  // namespace shoal::ops
