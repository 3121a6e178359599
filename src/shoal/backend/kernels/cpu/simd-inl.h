// Building blocks of the kernels. Highway includes this once per instruction set, so the guard toggles.
#if defined(SHOAL_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_SIMD_INL_H
#undef SHOAL_SIMD_INL_H
#else
#define SHOAL_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <limits>

#include "shoal/backend/kernels/common/array.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Wide>;
using WideInts = hn::RebindToSigned<Wide>;
using Ints = hn::Vec<WideInts>;
inline constexpr int64_t kLanes = hn::MaxLanes(Wide());

// Elsewhere Highway emulates fp16, truncating and losing infinities.
inline constexpr bool kHasFp16Conversion = HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX2 : HWY_TARGET == HWY_NEON;

template <typename D>
using Bits = hn::Vec<hn::RebindToUnsigned<D>>;

template <typename D>
HWY_INLINE hn::Vec<D> widen_fp16(D d, Bits<D> half) {
  const hn::RebindToUnsigned<D> du;
  const auto shifted = hn::BitCast(d, hn::ShiftLeft<13>(hn::And(half, hn::Set(du, 0x7FFF))));
  const auto finite = hn::Mul(shifted, hn::Set(d, 0x1p112F));
  const auto special = hn::Or(shifted, hn::Set(d, std::numeric_limits<float>::infinity()));
  const auto magnitude = hn::IfThenElse(hn::Ge(finite, hn::Set(d, 65536.0F)), special, finite);
  return hn::Or(magnitude, hn::BitCast(d, hn::ShiftLeft<16>(hn::And(half, hn::Set(du, 0x8000)))));
}

// Drops the low kDropped bits, rounding to nearest even.
template <int kDropped, typename DU>
HWY_INLINE hn::Vec<DU> round_off(DU du, hn::Vec<DU> bits) {
  const auto odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(du, 1));
  return hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, odd), hn::Set(du, (1U << (kDropped - 1)) - 1)));
}

template <typename D>
HWY_INLINE Bits<D> narrow_fp16(D d, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> du;
  const auto magnitude = hn::Abs(value);
  auto half = round_off<13>(du, hn::Sub(hn::BitCast(du, magnitude), hn::Set(du, 112U << 23)));
  // Adding 0.5 leaves the rounded bits of a subnormal at the bottom of the mantissa.
  const auto offset = hn::Set(d, 0.5F);
  const auto subnormal = hn::Sub(hn::BitCast(du, hn::Add(magnitude, offset)), hn::BitCast(du, offset));
  half = hn::IfThenElse(hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, 0x1p-14F))), subnormal, half);
  half =
      hn::IfThenElse(hn::RebindMask(du, hn::Ge(magnitude, hn::Set(d, 65536.0F))), hn::Set(du, 0x7C00), half);
  half = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)), hn::Set(du, 0x7E00), half);
  return hn::Or(half, hn::And(hn::ShiftRight<16>(hn::BitCast(du, value)), hn::Set(du, 0x8000)));
}

template <typename D>
HWY_INLINE Bits<D> narrow_bf16(D /*d*/, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> du;
  return hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)), hn::Set(du, 0x7FC0),
                        round_off<16>(du, hn::BitCast(du, value)));
}

// The branch on the dtype goes the same way throughout a loop, so it costs almost nothing.
template <typename D>
HWY_INLINE hn::Vec<D> load(D d, Array from, int64_t index) {
  if (from.dtype == DType::Fp32) return hn::LoadU(d, static_cast<const float*>(from.data) + index);
  const auto packed = hn::LoadU(hn::Rebind<uint16_t, D>(), static_cast<const uint16_t*>(from.data) + index);
  const auto bits = hn::PromoteTo(hn::RebindToUnsigned<D>(), packed);
  if (from.dtype == DType::Bf16) return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  if constexpr (kHasFp16Conversion) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), packed));
  } else {
    return widen_fp16(d, bits);
  }
}

template <typename D>
HWY_INLINE void store(hn::Vec<D> value, D d, Array to, int64_t index) {
  if (to.dtype == DType::Fp32) return hn::StoreU(value, d, static_cast<float*>(to.data) + index);
  const hn::Rebind<uint16_t, D> d16;
  uint16_t* address = static_cast<uint16_t*>(to.data) + index;
  if constexpr (kHasFp16Conversion) {
    if (to.dtype == DType::Fp16) {
      return hn::StoreU(hn::BitCast(d16, hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value)), d16, address);
    }
  }
  const auto bits = to.dtype == DType::Bf16 ? narrow_bf16(d, value) : narrow_fp16(d, value);
  hn::StoreU(hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), bits)), d16, address);
}

// Stops the compiler from reordering a product's sums and loads, which makes it spill registers.
template <typename V>
HWY_INLINE void keep_in_register([[maybe_unused]] V& sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("" : "+v"(sum.raw));
#endif
}

// Calls body(tag, index) on whole vectors, then on the remaining single elements. Both round alike, so an
// element's result does not depend on its position in the array.
template <typename Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(Wide(), index);
  for (; index < count; ++index) body(Single(), index);
}

// The sum of the vectors that term(tag, index) returns.
template <typename Term>
HWY_INLINE float sum_over(int64_t count, const Term& term) {
  Vector even = hn::Zero(Wide());
  Vector odd = even;
  int64_t index = 0;
  for (; index + 2 * kLanes <= count; index += 2 * kLanes) {
    even = hn::Add(even, term(Wide(), index));
    odd = hn::Add(odd, term(Wide(), index + kLanes));
  }
  if (index + kLanes <= count) {
    even = hn::Add(even, term(Wide(), index));
    index += kLanes;
  }
  float sum = hn::GetLane(hn::SumOfLanes(Wide(), hn::Add(even, odd)));
  for (; index < count; ++index) sum += hn::GetLane(term(Single(), index));
  return sum;
}

inline float dot(Array left, Array right, int64_t count) {
  return sum_over(count,
                  [&](auto d, int64_t i) HWY_ATTR { return hn::Mul(load(d, left, i), load(d, right, i)); });
}

HWY_INLINE float max_of(const float* values, int64_t count) {
  Vector best = hn::Set(Wide(), std::numeric_limits<float>::lowest());
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) best = hn::Max(best, hn::LoadU(Wide(), values + index));
  float result = hn::GetLane(hn::MaxOfLanes(Wide(), best));
  for (; index < count; ++index) result = HWY_MAX(result, values[index]);
  return result;
}

// Fetches values into the L2 cache. The hardware does not foresee short runs that lie far apart.
HWY_INLINE void prefetch_values(Array values, int64_t count) {
  constexpr int64_t kLineBytes = 64;
  for (int64_t at = 0; at < count * bytes_of(values.dtype); at += kLineBytes) {
    __builtin_prefetch(static_cast<const std::byte*>(values.data) + at, 0, 2);
  }
}

HWY_INLINE void convert(Array from, Array to, int64_t count) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR { store(load(d, from, i), d, to, i); });
}

// e^x within 2 ulp, saturating at e^88. Unlike Highway's it keeps NaN, which the overflow check relies on.
// Below e^-60 it gives 0, which keeps slow subnormal numbers out of the products that follow a softmax.
template <typename D>
HWY_INLINE hn::Vec<D> exponential(D d, hn::Vec<D> x) {
  const hn::RebindToSigned<D> di;
  x = hn::IfThenElse(hn::Gt(x, hn::Set(d, 88.0F)), hn::Set(d, 88.0F), x);
  // Adding this rounds x / ln 2 to an integer, and leaves it in the low bits with the exponent's bias.
  const auto rounder = hn::Set(d, 0x1.8p23F + 127);
  const auto biased = hn::MulAdd(x, hn::Set(d, 1.44269504F), rounder);
  const auto power = hn::Sub(biased, rounder);
  auto rest = hn::NegMulAdd(power, hn::Set(d, 0.693359375F), x);  // ln 2 in two parts; the first is exact.
  rest = hn::NegMulAdd(power, hn::Set(d, -2.12194440e-4F), rest);
  auto series = hn::Set(d, 1.0F / 5040);
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, hn::Set(d, coefficient));
  }
  const auto scale = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(di, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -60.0F)), hn::Mul(series, scale));
}

template <typename D>
HWY_INLINE hn::Vec<D> sigmoid(D d, hn::Vec<D> x) {
  return hn::Div(hn::Set(d, 1.0F), hn::Add(hn::Set(d, 1.0F), exponential(d, hn::Neg(x))));
}

// Near zero, 1 - e^(-2|x|) would cancel and lose digits, so the Taylor series is used there.
template <typename D>
HWY_INLINE hn::Vec<D> hyperbolic_tangent(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F), square = hn::Mul(x, x);
  auto series = hn::Set(d, 62.0F / 2835);
  for (const float coefficient : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
    series = hn::MulAdd(series, square, hn::Set(d, coefficient));
  }
  const auto power = exponential(d, hn::Mul(hn::Abs(x), hn::Set(d, -2.0F)));
  const auto quotient = hn::CopySign(hn::Div(hn::Sub(one, power), hn::Add(one, power)), x);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), hn::Set(d, 0.25F)), hn::Mul(x, series), quotient);
}

// Replaces each value v with cap * tanh(v / cap), and writes the derivatives of that unless they are null.
inline void soft_cap(float* values, int64_t count, float cap, float* derivatives = nullptr) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    const auto tangent = hyperbolic_tangent(d, hn::Div(hn::LoadU(d, values + i), hn::Set(d, cap)));
    hn::StoreU(hn::Mul(tangent, hn::Set(d, cap)), d, values + i);
    if (derivatives == nullptr) return;
    hn::StoreU(hn::NegMulAdd(tangent, tangent, hn::Set(d, 1.0F)), d, derivatives + i);
  });
}

// Replaces each value v with e^(v - shift), and returns their sum.
HWY_INLINE float exponentiate(float* values, int64_t count, float shift) {
  return sum_over(count, [&](auto d, int64_t i) HWY_ATTR {
    const auto power = exponential(d, hn::Sub(hn::LoadU(d, values + i), hn::Set(d, shift)));
    hn::StoreU(power, d, values + i);
    return power;
  });
}

inline void multiply_by(const float* factors, float* values, int64_t count) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(d, factors + i), hn::LoadU(d, values + i)), d, values + i);
  });
}

HWY_INLINE void scale_into(Array from, float factor, Array to, int64_t count) {
  for_each_vector(count, [&](auto d, int64_t i)
                             HWY_ATTR { store(hn::Mul(load(d, from, i), hn::Set(d, factor)), d, to, i); });
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
