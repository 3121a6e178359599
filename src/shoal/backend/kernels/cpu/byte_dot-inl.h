// Dot products of int8 values, four to each 32-bit lane. Every implementation is exact, so all give the same
// bits. The include guard toggles as in simd-inl.h.
#if defined(SHOAL_BYTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_BYTE_DOT_INL_H
#undef SHOAL_BYTE_DOT_INL_H
#else
#define SHOAL_BYTE_DOT_INL_H
#endif

#include "shoal/backend/kernels/cpu/quantized_panels.h"
#include "shoal/backend/kernels/cpu/simd-inl.h"

#if HWY_ARCH_X86
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64
#include <sys/auxv.h>
#endif

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

// Each implementation has two functions:
//   add(sum, weights, x)   where each lane of x has the same four signed bytes; a sum takes at most 8 calls
//   total(sum)             the 32-bit result
template <Quantization kKind>
struct PortableDot {
  template <int kByte>
  static HWY_INLINE Ints product(Ints weights, Ints x) {
    const Ints weight = hn::ShiftRight<24>(hn::ShiftLeft<24 - 8 * kByte>(weights));
    return hn::Mul(quantized::kInt8Excess == 0 ? weight : hn::And(weight, hn::Set(WideInts(), 0xFF)),
                   hn::ShiftRight<24>(hn::ShiftLeft<24 - 8 * kByte>(x)));
  }

  static HWY_INLINE Ints add(Ints sum, Ints weights, Ints x) {
    return hn::Add(hn::Add(sum, hn::Add(product<0>(weights, x), product<1>(weights, x))),
                   hn::Add(product<2>(weights, x), product<3>(weights, x)));
  }

  static HWY_INLINE Ints total(Ints sum) { return sum; }
};

// The dot-product instructions are written as assembly. Highway has no target for just these, and their
// intrinsics cannot be inlined into the code of another.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

#if HWY_TARGET == HWY_AVX2
HWY_INLINE Ints multiply_pairs(Ints positive, Ints x) { return {_mm256_maddubs_epi16(positive.raw, x.raw)}; }
HWY_INLINE Ints add_pairs(Ints pairs) { return {_mm256_madd_epi16(pairs.raw, _mm256_set1_epi16(1))}; }

HWY_INLINE Ints add_fours(Ints sum, Ints positive, Ints x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(positive.raw), "x"(x.raw));
  return sum;
}

inline bool has_dot_instruction() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0;
}
#else
HWY_INLINE Ints multiply_pairs(Ints positive, Ints x) { return {_mm512_maddubs_epi16(positive.raw, x.raw)}; }
HWY_INLINE Ints add_pairs(Ints pairs) { return {_mm512_madd_epi16(pairs.raw, _mm512_set1_epi16(1))}; }

HWY_INLINE Ints add_fours(Ints sum, Ints positive, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(positive.raw), "v"(x.raw));
  return sum;
}

inline bool has_dot_instruction() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (c & bit_AVX512VNNI) != 0;
}
#endif

// With VNNI, one instruction multiplies four pairs of bytes and adds them to a lane.
template <Quantization kKind>
struct FusedDot {
  static HWY_INLINE Ints add(Ints sum, Ints weights, Ints x) { return add_fours(sum, weights, x); }
  static HWY_INLINE Ints total(Ints sum) { return sum; }
};

// Without VNNI, adjacent products are added in 16 bits. A whole int4 group cannot overflow that (16 x 15 x
// 127). Nor can one int8 pair, because activations are scaled so that it is at most 255 x 128.
template <Quantization kKind>
struct BasicDot {
  static HWY_INLINE Ints add(Ints sum, Ints weights, Ints x) {
    const Ints pairs = multiply_pairs(weights, x);
    if (kKind == Quantization::Int8) return hn::Add(sum, add_pairs(pairs));
    const hn::Repartition<int16_t, Wide> d;
    return hn::BitCast(WideInts(), hn::Add(hn::BitCast(d, sum), hn::BitCast(d, pairs)));
  }

  static HWY_INLINE Ints total(Ints sum) { return kKind == Quantization::Int4 ? add_pairs(sum) : sum; }
};

#else

template <Quantization kKind>
using BasicDot = PortableDot<kKind>;

#if HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON
template <Quantization kKind>
struct FusedDot : PortableDot<kKind> {
  static HWY_INLINE Ints add(Ints sum, Ints weights, Ints x) {
    asm(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(weights.raw), "w"(x.raw));
    return sum;
  }
};

inline bool has_dot_instruction() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#else
template <Quantization kKind>
using FusedDot = PortableDot<kKind>;

inline bool has_dot_instruction() { return false; }
#endif

#endif

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
