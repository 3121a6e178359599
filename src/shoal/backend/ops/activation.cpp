#include "shoal/backend/ops/activation.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, Activation activation) {
  if (activation == Activation::Silu) return at::silu(x);
  if (activation == Activation::Gelu) return at::gelu(x);
  if (activation == Activation::GeluTanh) return at::gelu(x, "tanh");
  if (activation == Activation::Relu) return at::relu(x);
  return at::sigmoid(x);
}

at::Tensor backward(const at::Tensor& gradient, const at::Tensor& x, Activation activation) {
  if (activation == Activation::Silu) return at::silu_backward(gradient, x);
  if (activation == Activation::Gelu) return at::gelu_backward(gradient, x);
  if (activation == Activation::GeluTanh) return at::gelu_backward(gradient, x, "tanh");
  if (activation == Activation::Relu) return at::threshold_backward(gradient, x, 0);
  return at::sigmoid_backward(gradient.to(at::kFloat), at::sigmoid(x.to(at::kFloat))).to(x.scalar_type());
}

}  // namespace

at::Tensor activate(const at::Tensor& x, Activation activation) {
  if (!accelerator::has_cpu_kernels(x)) return plain(x.to(at::kFloat), activation).to(x.scalar_type());
  const at::Tensor out = at::empty_like(x);
  kernels::activate(activation, x.numel(), array_of(x), array_of(out));
  return attach_backward(out, {x}, [x, activation](const at::Tensor& gradient) -> Tensors {
    return {backward(gradient, x, activation)};
  });
}

}  // namespace shoal::ops
