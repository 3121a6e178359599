#include "shoal/backend/kernels/cpu/swiglu.h"

#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/swiglu.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = 1 << 14;

void backward_block(int64_t count, Array gate, Array up, Array out_gradient, Array gate_gradient,
                    Array up_gradient) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    const auto x = load(d, gate, i);
    const auto gradient = load(d, out_gradient, i);
    const auto openness = sigmoid(d, x);
    const auto silu = hn::Mul(x, openness);
    const auto slope = hn::MulAdd(silu, hn::Sub(hn::Set(d, 1.0F), openness), openness);
    store(hn::Mul(hn::Mul(gradient, load(d, up, i)), slope), d, gate_gradient, i);
    store(hn::Mul(gradient, silu), d, up_gradient, i);
  });
}

void swiglu(int64_t count, Array gate, Array up, Array out) {
  parallel_blocks(count, kBlock,
                  [&](int64_t at, int64_t end) { gate_into(end - at, gate + at, up + at, out + at); });
}

void swiglu_backward(int64_t count, Array gate, Array up, Array out_gradient, Array gate_gradient,
                     Array up_gradient) {
  parallel_blocks(count, kBlock, [&](int64_t at, int64_t end) {
    backward_block(end - at, gate + at, up + at, out_gradient + at, gate_gradient + at, up_gradient + at);
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(swiglu);
HWY_EXPORT(swiglu_backward);

void swiglu(int64_t count, Array gate, Array up, Array out) {
  HWY_DYNAMIC_DISPATCH(swiglu)(count, gate, up, out);
}

void swiglu_backward(int64_t count, Array gate, Array up, Array out_gradient, Array gate_gradient,
                     Array up_gradient) {
  HWY_DYNAMIC_DISPATCH(swiglu_backward)(count, gate, up, out_gradient, gate_gradient, up_gradient);
}

}  // namespace shoal::kernels
#endif
