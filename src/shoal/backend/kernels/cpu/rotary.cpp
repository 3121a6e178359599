#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/rotary.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

void rotate_head(Array x, Array cos, Array sin, float sign, int64_t half, Array out) {
  for_each_vector(half, [&](auto d, int64_t i) HWY_ATTR {
    const auto first = load(d, x, i);
    const auto second = load(d, x, half + i);
    const auto cosine = load(d, cos, i);
    const auto sine = hn::Mul(load(d, sin, i), hn::Set(d, sign));
    store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), d, out, i);
    store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), d, out, half + i);
  });
}

void rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, int64_t head_dim, bool reverse,
            const Matrix& out) {
  parallel_blocks(x.rows, 32, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t column = 0; column < x.columns; column += head_dim) {
        rotate_head(x.at(token, column), cos.at(token), sin.at(token), reverse ? -1 : 1, cos.columns,
                    out.at(token, column));
        const int64_t rotated = 2 * cos.columns;
        convert(x.at(token, column + rotated), out.at(token, column + rotated), head_dim - rotated);
      }
    }
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(rotate);

void CpuKernels::rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, int64_t head_dim, bool reverse,
                        const Matrix& out) const {
  HWY_DYNAMIC_DISPATCH(rotate)(x, cos, sin, head_dim, reverse, out);
}

}  // namespace shoal::kernels
#endif
