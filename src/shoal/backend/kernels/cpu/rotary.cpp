#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/backend/kernels/cpu/scratch.h"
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

void rotate_halves(Array x, Array cos, Array sin, float sign, int64_t half, Array out) {
  for_each_vector(half, [&](auto d, int64_t i) HWY_ATTR {
    const auto first = load(d, x, i);
    const auto second = load(d, x, half + i);
    const auto cosine = load(d, cos, i);
    const auto sine = hn::Mul(load(d, sin, i), hn::Set(d, sign));
    store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), d, out, i);
    store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), d, out, half + i);
  });
}

// `factors` has a row of cosines and a row of sines, with one of each for every element of x. An element's
// sine has the sign with which its partner enters it.
void rotate_neighbors(Array x, const Matrix& factors, Array out) {
  for_each_vector(factors.columns, [&](auto d, int64_t i) HWY_ATTR {
    const auto own = load(d, x, i);
    auto partners = own;
    if constexpr (hn::MaxLanes(decltype(d)()) == 1) {
      partners = load(d, x, i ^ 1);
    } else {
      partners = hn::Reverse2(d, own);
    }
    const auto scaled = hn::Mul(own, load(d, factors.at(0), i));
    store(hn::MulAdd(partners, load(d, factors.at(1), i), scaled), d, out, i);
  });
}

// The factors of rotate_neighbors for one token. They are valid until this thread's next call.
Matrix neighbors_factors(const RotaryArguments& rotary, int64_t token, float sign) {
  thread_local Scratch scratch;
  const Matrix factors = scratch.matrix(2, 2 * rotary.cos.columns);
  for (int64_t i = 0; i < factors.columns; ++i) {
    row_of(factors, 0)[i] = row_of(rotary.cos, token)[i / 2];
    row_of(factors, 1)[i] = row_of(rotary.sin, token)[i / 2] * (i % 2 == 0 ? -sign : sign);
  }
  return factors;
}

void rotate(const Matrix& x, const RotaryArguments& rotary, const Matrix& out) {
  const float sign = rotary.reverse ? -1 : 1;
  const int64_t pairs = rotary.cos.columns;
  parallel_blocks(x.rows, 32, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const Matrix factors = rotary.interleaved ? neighbors_factors(rotary, token, sign) : Matrix();
      for (int64_t column = 0; column < x.columns; column += rotary.head_dim) {
        const Array from = x.at(token, column), to = out.at(token, column);
        if (rotary.interleaved) {
          rotate_neighbors(from, factors, to);
        } else {
          rotate_halves(from, rotary.cos.at(token), rotary.sin.at(token), sign, pairs, to);
        }
        convert(from + 2 * pairs, to + 2 * pairs, rotary.head_dim - 2 * pairs);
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

void CpuKernels::rotate(const Matrix& x, const RotaryArguments& rotary, const Matrix& out) const {
  HWY_DYNAMIC_DISPATCH(rotate)(x, rotary, out);
}

}  // namespace shoal::kernels
#endif
