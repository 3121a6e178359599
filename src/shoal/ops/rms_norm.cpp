#include "shoal/ops/rms_norm.h"

#include "shoal/ops/autograd.h"
#include "shoal/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, Parameter& weight, float epsilon) {
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor normed = wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
  return (normed * weight.tracked_fp32()).to(x.scalar_type());
}

at::Tensor tuned(const at::Tensor& x, Parameter& weight, float epsilon) {
  const at::Tensor out = at::empty_like(x);
  accelerator::kernels_for(x)->rms_norm(matrix_of(x), array_of(weight.value()), epsilon, matrix_of(out));
  return attach_backward(out, {x, weight.value()}, [=, &weight](const at::Tensor& gradient) -> Tensors {
    const at::Tensor x_gradient = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm_backward(
        matrix_of(x), array_of(weight.value()), epsilon, matrix_of(gradient), matrix_of(x_gradient),
        weight.trainable() ? weight.gradient_sink().data_ptr<float>() : nullptr);
    return {x_gradient};
  });
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon) {
  const at::Tensor runs = x.contiguous().view({-1, weight.spec().elements()});
  return (accelerator::kernels_for(x) != nullptr ? tuned : plain)(runs, weight, epsilon).view_as(x);
}

}  // namespace shoal::ops
