#include "shoal/backend/ops/activation.h"

#include "shoal/backend/kernels/cpu/activation.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/parallel.h"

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

at::Tensor plain_gate(const at::Tensor& gate, const at::Tensor& up, Glu glu) {
  if (!glu.is_clamped()) return plain(gate, glu.activation) * up;
  const at::Tensor clamped = gate.clamp_max(glu.limit);
  return clamped * at::sigmoid(clamped * glu.alpha) * (up.clamp(-glu.limit, glu.limit) + 1);
}

at::Tensor tuned_gate(const at::Tensor& gate, const at::Tensor& up, Glu glu) {
  const auto forward = [=] {
    at::Tensor out = at::empty_like(gate);
    accelerator::kernels_for(gate)->gated_activation(glu, gate.numel(), array_of(gate), array_of(up),
                                                     array_of(out));
    return out;
  };
  const auto gradients = [=](const at::Tensor& gradient) {
    Tensors results = {at::empty_like(gate), at::empty_like(up)};
    accelerator::kernels_for(gate)->gated_activation_backward(glu, gate.numel(), array_of(gate), array_of(up),
                                                              array_of(gradient), array_of(results[0]),
                                                              array_of(results[1]));
    return results;
  };
  return attach_backward(forward(), {gate, up}, gradients, forward);
}

// In generation, the gate and the up projection are often the halves of one matrix's rows.
bool is_strided_constant(const at::Tensor& x) {
  return x.dim() == 2 && !x.is_contiguous() && x.stride(1) == 1 && !x.requires_grad();
}

// It reads the operands in place, which saves copying both.
at::Tensor gate_by_rows(const at::Tensor& gate, const at::Tensor& up, Glu glu) {
  constexpr int64_t kTaskElements = 1 << 13;
  at::Tensor out = at::empty(gate.sizes(), gate.options());
  const kernels::Matrix gates = matrix_of(gate), ups = matrix_of(up), results = matrix_of(out);
  parallel_blocks(results.rows, ceil_div(kTaskElements, results.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      kernels::gate_block(glu, results.columns, gates.at(row), ups.at(row), results.at(row));
  });
  return out;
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

at::Tensor gated_activation(const at::Tensor& gate, const at::Tensor& up, Glu glu) {
  if (accelerator::has_cpu_kernels(gate) && is_strided_constant(gate) && is_strided_constant(up))
    return gate_by_rows(gate, up, glu);
  if (accelerator::kernels_for(gate) != nullptr) return tuned_gate(gate.contiguous(), up.contiguous(), glu);
  return plain_gate(gate.to(at::kFloat), up.to(at::kFloat), glu).to(gate.scalar_type());
}

Tensors split_gate_up(const at::Tensor& fused, bool interleaved) {
  return interleaved ? fused.unflatten(1, {fused.size(1) / 2, 2}).unbind(2) : fused.chunk(2, 1);
}

at::Tensor soft_cap(const at::Tensor& x, float cap) {
  return cap > 0 ? activate((x / cap).contiguous(), Activation::Tanh) * cap : x;
}

}  // namespace shoal::ops
