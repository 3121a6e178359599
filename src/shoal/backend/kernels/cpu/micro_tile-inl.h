// What all matrix products share. A micro-tile of the result is summed in registers, from a strip (a few rows
// of the left operand) and a panel (a few vectors' width of the right operand's columns). "Depth" is the
// inner dimension. The include guard toggles as in simd-inl.h.
#if defined(SHOAL_MICRO_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_MICRO_TILE_INL_H
#undef SHOAL_MICRO_TILE_INL_H
#else
#define SHOAL_MICRO_TILE_INL_H
#endif

#include <type_traits>

#include "shoal/backend/kernels/cpu/simd-inl.h"
#include "shoal/core/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

inline constexpr bool kHas32Registers = HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX3 : HWY_ARCH_ARM_A64;
inline constexpr int64_t kStripRows = 6;
inline constexpr int64_t kPanelVectors = kHas32Registers ? 4 : 2;
inline constexpr int64_t kPanelColumns = kPanelVectors * kLanes;

// Products in fp32 sum their depth in nearly equal blocks of at most this size, and then add the blocks' sums
// in order. Training's and generation's products cut the same blocks, and so give the same bits.
inline constexpr int64_t kBlockDepth = 640;

constexpr int64_t block_depth(int64_t depth, int64_t most = kBlockDepth, int64_t multiple = 16) {
  return round_up(ceil_div(depth, ceil_div(depth, most)), multiple);
}

// Whether this is one of AMD's cores with AVX2 or better.
inline bool is_amd() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

inline constexpr bool kCanDotPairs = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

// sum + left * right. With kPairs, a lane of each factor holds two bf16 values, and both products are added.
// That instruction is assembly for the same reason as those in byte_dot-inl.h.
template <bool kPairs>
HWY_INLINE Vector multiply_add(Vector left, Vector right, Vector sum) {
  static_assert(kCanDotPairs || !kPairs);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
  }
#endif
  return hn::MulAdd(left, right, sum);
}

// Each element is one chain of multiply-adds, so its bits do not depend on the micro-tile's shape.
template <int64_t kRows, int64_t kVectors, bool kPairs = false>
class MicroTile {
 public:
  HWY_INLINE MicroTile() {
    for_each([](int64_t, int64_t, Vector& sum) HWY_ATTR { sum = hn::Zero(Wide()); });
  }

  // Adds one outer product: the scalar left(row) times the vector right(column).
  template <typename Left, typename Right>
  HWY_INLINE void add(const Left& left, const Right& right) {
    Vector columns[kVectors];
#pragma GCC unroll 16
    for (int64_t v = 0; v < kVectors; ++v) columns[v] = right(v * kLanes);
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
      const Vector factor = hn::Set(Wide(), left(row));
#pragma GCC unroll 16
      for (int64_t v = 0; v < kVectors; ++v) {
        sums_[row][v] = multiply_add<kPairs>(factor, columns[v], sums_[row][v]);
        keep_in_register(sums_[row][v]);
      }
    }
  }

  // Calls visit(row, column, sum) for each vector.
  template <typename Visit>
  HWY_INLINE void for_each(const Visit& visit) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
      for (int64_t v = 0; v < kVectors; ++v) visit(row, v * kLanes, sums_[row][v]);
    }
  }

 private:
  Vector sums_[kRows][kVectors];
};

// Calls body(height), with a height of 1 to kStripRows as a compile-time constant.
template <int64_t kHeight = kStripRows, typename Body>
HWY_INLINE void with_height(int64_t height, const Body& body) {
  if constexpr (kHeight > 1) {
    if (height < kHeight) return with_height<kHeight - 1>(height, body);
  }
  body(std::integral_constant<int64_t, kHeight>());
}

// Calls body(dtype) with a compile-time constant, since a product's inner loop cannot afford to branch on it.
template <typename Body>
HWY_INLINE void with_dtype(DType dtype, const Body& body) {
  if (dtype == DType::Fp16) return body(std::integral_constant<DType, DType::Fp16>());
  if (dtype == DType::Bf16) return body(std::integral_constant<DType, DType::Bf16>());
  body(std::integral_constant<DType, DType::Fp32>());
}

// A prefetch cursor that moves through the next block of weights while the current one is multiplied.
struct Lookahead {
  const std::byte* address = nullptr;
  int64_t step = 0;  // In bytes: a cache line divided by the number of strips.

  HWY_INLINE void prefetch(int64_t steps) {
    for (int64_t i = 0; i < steps; ++i, address += step) __builtin_prefetch(address, 0, 2);
  }
};

// Cuts rows into strips of nearly equal height, since a short one has too few sums to keep the core busy.
class Strips {
 public:
  explicit Strips(int64_t rows, int64_t tallest = kStripRows)
      : count_((rows + tallest - 1) / tallest), height_(rows / count_), taller_(rows % count_) {}

  int64_t count() const { return count_; }
  int64_t first_row(int64_t strip) const { return strip * height_ + HWY_MIN(strip, taller_); }
  int64_t height(int64_t strip) const { return height_ + (strip < taller_ ? 1 : 0); }

 private:
  int64_t count_, height_, taller_;
};

HWY_INLINE void transpose_square([[maybe_unused]] Vector (&lines)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  // Each round moves one bit of the column index into the row index.
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Vector parted[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      parted[i] = hn::ConcatEven(Wide(), lines[2 * i + 1], lines[2 * i]);
      parted[i + kLanes / 2] = hn::ConcatOdd(Wide(), lines[2 * i + 1], lines[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) lines[i] = parted[i];
  }
#endif
}

// Copies b, whose columns are contiguous, to fp32 rows that are `stride` apart.
inline void transpose_into(const Matrix b, float* rows, int64_t stride) {
  const int64_t done_columns = b.columns / kLanes * kLanes;
  const int64_t done_depth = b.rows / kLanes * kLanes;
  with_dtype(b.values.dtype, [&](auto dtype) HWY_ATTR {
    for (int64_t column = 0; column < done_columns; column += kLanes) {
      const Array source{b.at(0, column).data, dtype()};
      for (int64_t k = 0; k < done_depth; k += kLanes) {
        Vector lines[kLanes];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) lines[i] = load(Wide(), source, i * b.column_stride + k);
        transpose_square(lines);
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) hn::StoreU(lines[i], Wide(), rows + (k + i) * stride + column);
      }
    }
  });
  for (int64_t column = 0; column < b.columns; ++column) {
    for (int64_t k = column < done_columns ? done_depth : 0; k < b.rows; ++k) {
      hn::StoreU(load(Single(), b.at(k, column), 0), Single(), rows + k * stride + column);
    }
  }
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
