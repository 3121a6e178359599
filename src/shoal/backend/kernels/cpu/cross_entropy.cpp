#include "shoal/backend/kernels/cpu/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

float cross_entropy_row(float* logits, int64_t count, int64_t target, float scale) {
  // One fp32 sum over a whole vocabulary would drop its many small terms.
  constexpr int64_t kSumBlock = 1024;
  const float largest = max_of(logits, count);
  const float shortfall = largest - logits[target];
  double total = 0;
  for (int64_t at = 0; at < count; at += kSumBlock) {
    total += exponentiate(logits + at, std::min(kSumBlock, count - at), largest);
  }
  const double target_gradient = (logits[target] / total - 1) * scale;
  scale_into({logits}, static_cast<float>(scale / total), {logits}, count);
  logits[target] = static_cast<float>(target_gradient);
  return static_cast<float>(std::log(total) + shortfall);
}

void cross_entropy(const Matrix& logits, const int64_t* targets, float scale, float* losses) {
  parallel_for(logits.rows, [&](int64_t row) {
    losses[row] = cross_entropy_row(row_of(logits, row), logits.columns, targets[row], scale);
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(cross_entropy);

void cross_entropy(const Matrix& logits, const int64_t* targets, float scale, float* losses) {
  HWY_DYNAMIC_DISPATCH(cross_entropy)(logits, targets, scale, losses);
}

}  // namespace shoal::kernels
#endif
