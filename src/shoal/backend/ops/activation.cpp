#include "shoal/backend/ops/activation.h"

#include "shoal/backend/kernels/cpu/activation.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, Activation activation) {
  if (activation == Activation::Silu) return at::silu(x);
  if (activation == Activation::Gelu) return at::gelu(x);
  if (activation == Activation::GeluTanh) return at::gelu(x, "tanh");
  if (activation == Activation::Relu) return at::relu(x);
  return activation == Activation::Tanh ? at::tanh(x) : at::sigmoid(x);
}

at::Tensor backward(const at::Tensor& gradient, const at::Tensor& x, Activation activation) {
  if (activation == Activation::Silu) return at::silu_backward(gradient, x);
  if (activation == Activation::Gelu) return at::gelu_backward(gradient, x);
  if (activation == Activation::GeluTanh) return at::gelu_backward(gradient, x, "tanh");
  if (activation == Activation::Relu) return at::threshold_backward(gradient, x, 0);
  const at::Tensor wide = gradient.to(at::kFloat), out = plain(x.to(at::kFloat), activation);
  return (activation == Activation::Tanh ? at::tanh_backward(wide, out) : at::sigmoid_backward(wide, out))
      .to(x.scalar_type());
}

at::Tensor tuned_gate(const at::Tensor& gate, const at::Tensor& up, Activation activation) {
  const auto forward = [=] {
    at::Tensor out = at::empty_like(gate);
    accelerator::kernels_for(gate)->gated_activation(activation, gate.numel(), array_of(gate), array_of(up),
                                                     array_of(out));
    return out;
  };
  const auto gradients = [=](const at::Tensor& gradient) {
    Tensors results = {at::empty_like(gate), at::empty_like(up)};
    accelerator::kernels_for(gate)->gated_activation_backward(activation, gate.numel(), array_of(gate),
                                                              array_of(up), array_of(gradient),
                                                              array_of(results[0]), array_of(results[1]));
    return results;
  };
  return attach_backward(forward(), {gate, up}, gradients, forward);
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

at::Tensor gated_activation(const at::Tensor& gate, const at::Tensor& up, Activation activation) {
  if (accelerator::kernels_for(gate) != nullptr)
    return tuned_gate(gate.contiguous(), up.contiguous(), activation);
  return (plain(gate.to(at::kFloat), activation) * up.to(at::kFloat)).to(gate.scalar_type());
}

at::Tensor soft_cap(const at::Tensor& x, float cap) {
  return cap > 0 ? activate((x / cap).contiguous(), Activation::Tanh) * cap : x;
}

}  // namespace shoal::ops
