#include "shoal/backend/kernels/cpu/logits.h"

#include <algorithm>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/logits.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

float largest_of(const float* logits, int64_t count) { return max_of(logits, count); }

double softmax_weights(const float* logits, int64_t count, float largest, float temperature, float* weights) {
  // Blocks are added in fp64, which keeps the many small terms.
  constexpr int64_t kSumBlock = 1024;
  double total = 0;
  for (int64_t at = 0; at < count; at += kSumBlock) {
    total += sum_over(std::min(kSumBlock, count - at), [&](auto d, int64_t i) HWY_ATTR {
      const auto shortfall = hn::Sub(hn::LoadU(d, logits + at + i), hn::Set(d, largest));
      const auto weight = exponential(d, hn::Div(shortfall, hn::Set(d, temperature)));
      hn::StoreU(weight, d, weights + at + i);
      return weight;
    });
  }
  return total;
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(largest_of);
HWY_EXPORT(softmax_weights);

float largest_of(std::span<const float> logits) {
  return HWY_DYNAMIC_DISPATCH(largest_of)(logits.data(), std::ssize(logits));
}

double softmax_weights(std::span<const float> logits, float largest, float temperature,
                       std::span<float> weights) {
  return HWY_DYNAMIC_DISPATCH(softmax_weights)(logits.data(), std::ssize(logits), largest, temperature,
                                               weights.data());
}

}  // namespace shoal::kernels
#endif
