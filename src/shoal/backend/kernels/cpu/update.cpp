#include <algorithm>
#include <numeric>
#include <vector>

#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/update.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kSmallestShare = 1 << 12;
constexpr int64_t kPrefetchDistance = 256;
constexpr int64_t kSumBlock = 1 << 14;

// The operations that formulas.h needs. They use no fused multiply-add, so every CPU gives the same bits.
template <typename V, typename D = hn::DFromV<V>>
HWY_INLINE V operator*(V vector, float factor) {
  return hn::Mul(vector, hn::Set(D(), factor));
}

template <typename V, typename D = hn::DFromV<V>>
HWY_INLINE V operator+(V vector, float term) {
  return hn::Add(vector, hn::Set(D(), term));
}

template <typename V>
HWY_INLINE V root(V vector) {
  return hn::Sqrt(vector);
}

template <typename V, typename D = hn::DFromV<V>>
HWY_INLINE V sign(V vector) {
  return hn::IfThenZeroElse(hn::Eq(vector, hn::Zero(D())), hn::CopySign(hn::Set(D(), 1.0F), vector));
}

#define SHOAL_WANTS_ARITHMETIC
#include "shoal/backend/kernels/common/formulas.h"

// The arguments are copies, so that the compiler knows that no store changes a coefficient or a pointer.
template <typename Kind>
HWY_FLATTEN void update_block(const Kind formula, float gradient_scale, const UpdateArrays arrays,
                              int64_t begin, int64_t end) {
  for_each_vector(end - begin, [&](auto d, int64_t offset) HWY_ATTR {
    const int64_t i = begin + offset;
    const int64_t ahead = std::min(i + kPrefetchDistance, end);
    __builtin_prefetch(arrays.before.master + ahead);
    __builtin_prefetch(arrays.gradient + ahead);
    for (int s = 0; s < Kind::kStates; ++s) __builtin_prefetch(arrays.before.state[s] + ahead);
    auto weight = hn::LoadU(d, arrays.before.master + i);
    auto gradient = hn::LoadU(d, arrays.gradient + i) * gradient_scale;
    decltype(weight) state[kMaxStates];
    for (int s = 0; s < Kind::kStates; ++s) state[s] = hn::LoadU(d, arrays.before.state[s] + i);
    evaluate(formula, weight, gradient, state);
    for (int s = 0; s < Kind::kStates; ++s) hn::StoreU(state[s], d, arrays.after.state[s] + i);
    if constexpr (Kind::kYieldsDirection) {
      hn::StoreU(gradient, d, arrays.gradient + i);
    } else {
      hn::StoreU(weight, d, arrays.after.master + i);
      if (arrays.rounded.data != nullptr) store(weight, d, arrays.rounded, i);
    }
  });
}

void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays) {
  // Each thread gets one long range, which suits the prefetcher. The results do not depend on the split.
  const int64_t share = std::max(kSmallestShare, round_up(ceil_div(arrays.count, thread_count()), kLanes));
  parallel_blocks(arrays.count, share, [&](int64_t begin, int64_t end) {
    std::visit([&](const auto& kind) { update_block(kind, gradient_scale, arrays, begin, end); }, formula);
  });
}

double block_squares(const float* values, int64_t count) {
  constexpr int64_t kFp32Run = 1024;
  double sum = 0;
  for (int64_t at = 0; at < count; at += kFp32Run) {
    sum += sum_over(std::min(kFp32Run, count - at), [&](auto d, int64_t i) HWY_ATTR {
      const auto value = hn::LoadU(d, values + at + i);
      return hn::Mul(value, value);
    });
  }
  return sum;
}

double sum_of_squares(const float* values, int64_t count) {
  std::vector<double> sums(ceil_div(count, kSumBlock));
  parallel_blocks(count, kSumBlock, [&](int64_t begin, int64_t end) {
    sums[begin / kSumBlock] = block_squares(values + begin, end - begin);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(update);
HWY_EXPORT(sum_of_squares);

void CpuKernels::update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays) const {
  HWY_DYNAMIC_DISPATCH(update)(formula, gradient_scale, arrays);
}

void CpuKernels::add_squares(const float* values, int64_t count, double* sum) const {
  *sum += HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}

}  // namespace shoal::kernels
#endif
