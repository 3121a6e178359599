#include "shoal/backend/kernels/cpu/activation.h"

#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/activation.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

template <typename D>
HWY_INLINE hn::Vec<D> normal_density(D d, hn::Vec<D> x) {
  return hn::Mul(exponential(d, hn::Mul(hn::Mul(x, x), hn::Set(d, -0.5F))), hn::Set(d, kNormalDensityAtZero));
}

// The standard normal distribution function, within 2e-7 (Abramowitz and Stegun, formula 26.2.17).
template <typename D>
HWY_INLINE hn::Vec<D> normal_cdf(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto t = hn::Div(one, hn::MulAdd(hn::Abs(x), hn::Set(d, 0.2316419F), one));
  auto series = hn::Set(d, 1.330274429F);
  for (const float coefficient : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = hn::MulAdd(series, t, hn::Set(d, coefficient));
  }
  const auto tail = hn::Mul(hn::Mul(series, t), normal_density(d, x));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail));
}

// Returns the activation of x and sets its derivative, which the compiler drops if the caller ignores it.
template <typename D>
HWY_INLINE hn::Vec<D> evaluate(Activation activation, D d, hn::Vec<D> x, hn::Vec<D>& derivative) {
  const auto one = hn::Set(d, 1.0F);
  if (activation == Activation::Silu) {
    const auto factor = sigmoid(d, x), value = hn::Mul(x, factor);
    derivative = hn::MulAdd(value, hn::Sub(one, factor), factor);
    return value;
  }
  if (activation == Activation::GeluTanh) {
    const auto square = hn::Mul(x, x), linear = hn::Set(d, kGeluLinear);
    const auto factor = sigmoid(d, hn::Mul(x, hn::MulAdd(square, hn::Set(d, kGeluCubic), linear)));
    const auto value = hn::Mul(x, factor), inner = hn::MulAdd(square, hn::Set(d, 3 * kGeluCubic), linear);
    derivative = hn::MulAdd(hn::Mul(value, inner), hn::Sub(one, factor), factor);
    return value;
  }
  if (activation == Activation::Gelu) {
    const auto factor = normal_cdf(d, x);
    derivative = hn::MulAdd(x, normal_density(d, x), factor);
    return hn::Mul(x, factor);
  }
  if (activation == Activation::Relu) {
    derivative = hn::IfThenElseZero(hn::Gt(x, hn::Zero(d)), one);
    return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(d)), x);
  }
  const bool is_tanh = activation == Activation::Tanh;
  const auto value = is_tanh ? hyperbolic_tangent(d, x) : sigmoid(d, x);
  derivative = hn::NegMulAdd(value, value, is_tanh ? one : value);
  return value;
}

void activate_block(Activation activation, int64_t count, Array x, Array out) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    auto unused = hn::Zero(d);
    store(evaluate(activation, d, load(d, x, i), unused), d, out, i);
  });
}

// Returns the gate's factor of a gated linear unit, and sets its derivative. Clamping keeps NaN.
template <typename D>
HWY_INLINE hn::Vec<D> gate_factor(Glu glu, D d, hn::Vec<D> gate, hn::Vec<D>& derivative) {
  if (!glu.is_clamped()) return evaluate(glu.activation, d, gate, derivative);
  const auto limit = hn::Set(d, glu.limit), alpha = hn::Set(d, glu.alpha);
  const auto beyond = hn::Gt(gate, limit);
  const auto clamped = hn::IfThenElse(beyond, limit, gate);
  const auto factor = sigmoid(d, hn::Mul(clamped, alpha)), value = hn::Mul(clamped, factor);
  derivative = hn::IfThenZeroElse(
      beyond, hn::MulAdd(hn::Mul(value, alpha), hn::Sub(hn::Set(d, 1.0F), factor), factor));
  return value;
}

// The same for the other factor.
template <typename D>
HWY_INLINE hn::Vec<D> up_factor(Glu glu, D d, hn::Vec<D> up, hn::Vec<D>& derivative) {
  const auto one = hn::Set(d, 1.0F), limit = hn::Set(d, glu.limit);
  derivative = one;
  if (!glu.is_clamped()) return up;
  const auto beyond = hn::Gt(hn::Abs(up), limit);
  derivative = hn::IfThenZeroElse(beyond, one);
  return hn::Add(hn::IfThenElse(beyond, hn::CopySign(limit, up), up), one);
}

void gate_forward(Glu glu, int64_t count, Array gate, Array up, Array out) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    auto unused = hn::Zero(d);
    const auto of_gate = gate_factor(glu, d, load(d, gate, i), unused);
    store(hn::Mul(of_gate, up_factor(glu, d, load(d, up, i), unused)), d, out, i);
  });
}

void gate_backward(Glu glu, int64_t count, Array gate, Array up, Array out_gradient, Array gate_gradient,
                   Array up_gradient) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    auto gate_derivative = hn::Zero(d), up_derivative = hn::Zero(d);
    const auto of_gate = gate_factor(glu, d, load(d, gate, i), gate_derivative);
    const auto of_up = up_factor(glu, d, load(d, up, i), up_derivative);
    const auto gradient = load(d, out_gradient, i);
    store(hn::Mul(hn::Mul(gradient, of_up), gate_derivative), d, gate_gradient, i);
    store(hn::Mul(hn::Mul(gradient, of_gate), up_derivative), d, up_gradient, i);
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(activate_block);
HWY_EXPORT(gate_forward);
HWY_EXPORT(gate_backward);

constexpr int64_t kTaskElements = 1 << 14;

void activate(Activation activation, int64_t count, Array x, Array out) {
  parallel_blocks(count, kTaskElements, [&](int64_t at, int64_t end) {
    HWY_DYNAMIC_DISPATCH(activate_block)(activation, end - at, x + at, out + at);
  });
}

void gate_block(Glu glu, int64_t count, Array gate, Array up, Array out) {
  HWY_DYNAMIC_DISPATCH(gate_forward)(glu, count, gate, up, out);
}

void CpuKernels::gated_activation(Glu glu, int64_t count, Array gate, Array up, Array out) const {
  parallel_blocks(count, kTaskElements,
                  [&](int64_t at, int64_t end) { gate_block(glu, end - at, gate + at, up + at, out + at); });
}

void CpuKernels::gated_activation_backward(Glu glu, int64_t count, Array gate, Array up, Array out_gradient,
                                           Array gate_gradient, Array up_gradient) const {
  parallel_blocks(count, kTaskElements, [&](int64_t at, int64_t end) {
    HWY_DYNAMIC_DISPATCH(gate_backward)(glu, end - at, gate + at, up + at, out_gradient + at,
                                        gate_gradient + at, up_gradient + at);
  });
}

}  // namespace shoal::kernels
#endif
