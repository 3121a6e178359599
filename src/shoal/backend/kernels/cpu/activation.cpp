#include "shoal/backend/kernels/cpu/activation.h"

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

// The standard normal distribution's share below x, within 2e-7 (Abramowitz and Stegun, formula 26.2.17).
template <typename D>
HWY_INLINE hn::Vec<D> normal_share(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto t = hn::Div(one, hn::MulAdd(hn::Abs(x), hn::Set(d, 0.2316419F), one));
  auto series = hn::Set(d, 1.330274429F);
  for (const float coefficient : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = hn::MulAdd(series, t, hn::Set(d, coefficient));
  }
  const auto bell = exponential(d, hn::Mul(hn::Mul(x, x), hn::Set(d, -0.5F)));
  const auto tail = hn::Mul(hn::Mul(series, t), hn::Mul(bell, hn::Set(d, 0.398942280F)));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail));
}

// Its approximation by a hyperbolic tangent, written as (1 + tanh u) / 2 = sigmoid(2u).
template <typename D>
HWY_INLINE hn::Vec<D> tanh_share(D d, hn::Vec<D> x) {
  constexpr float kSlope = 1.595769122F;  // 2 sqrt(2 / pi)
  return sigmoid(d,
                 hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(d, 0.044715F * kSlope), hn::Set(d, kSlope))));
}

template <typename D>
HWY_INLINE hn::Vec<D> evaluate(Activation activation, D d, hn::Vec<D> x) {
  if (activation == Activation::Silu) return hn::Mul(x, sigmoid(d, x));
  if (activation == Activation::Gelu) return hn::Mul(x, normal_share(d, x));
  if (activation == Activation::GeluTanh) return hn::Mul(x, tanh_share(d, x));
  if (activation == Activation::Relu) return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(d)), x);
  return sigmoid(d, x);
}

void activate_block(Activation activation, int64_t count, Array x, Array out) {
  for_each_vector(
      count, [&](auto d, int64_t i) HWY_ATTR { store(evaluate(activation, d, load(d, x, i)), d, out, i); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(activate_block);

void activate(Activation activation, int64_t count, Array x, Array out) {
  constexpr int64_t kBlock = 1 << 14;
  parallel_blocks(count, kBlock, [&](int64_t at, int64_t end) {
    HWY_DYNAMIC_DISPATCH(activate_block)(activation, end - at, x + at, out + at);
  });
}

}  // namespace shoal::kernels
#endif
