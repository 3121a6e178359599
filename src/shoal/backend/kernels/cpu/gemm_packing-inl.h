// Copies blocks of gemm's operands into the order in which they are multiplied. The guard toggles as in
// simd-inl.h.
#if defined(SHOAL_GEMM_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_GEMM_PACKING_INL_H
#undef SHOAL_GEMM_PACKING_INL_H
#else
#define SHOAL_GEMM_PACKING_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "shoal/backend/kernels/cpu/gemm.h"
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

inline constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

// An odd number of cache lines, so that rows this far apart use all of a cache's sets.
constexpr int64_t spread_stride(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// Prefetches the block that will be packed next, spread over `steps` calls while the current one is
// multiplied.
class Prefetcher {
 public:
  Prefetcher() = default;

  Prefetcher(const Matrix& block, int64_t steps) {
    const Matrix runs = block.column_stride == 1 ? block : block.transposed();
    run_ = static_cast<const std::byte*>(runs.values.data);
    run_bytes_ = runs.columns * bytes_of(runs.values.dtype);
    run_distance_ = runs.row_stride * bytes_of(runs.values.dtype);
    left_ = runs.rows * ceil_div(run_bytes_, kCacheLine);
    per_step_ = ceil_div(left_, steps);
  }

  HWY_INLINE void advance() {
    for (int64_t lines = std::min(per_step_, left_); lines > 0; --lines, --left_) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += kCacheLine;
      if (offset_ < run_bytes_) continue;
      offset_ = 0;
      run_ += run_distance_;
    }
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t run_bytes_ = 0, run_distance_ = 0, offset_ = 0, left_ = 0, per_step_ = 0;
};

// Returns an fp32 copy with contiguous rows, padded with rows of zeros to a multiple of `multiple`.
inline Matrix pack_left(const Matrix& a, int64_t multiple, Scratch& scratch) {
  const int64_t stride = spread_stride(a.columns);
  const int64_t rows = round_up(a.rows, multiple);
  float* packed = scratch.floats(rows * stride);
  if (a.column_stride == 1) {
    for (int64_t row = 0; row < a.rows; ++row) convert(a.at(row), {packed + row * stride}, a.columns);
  } else {
    transpose_into(a, packed, stride);
  }
  std::fill(packed + a.rows * stride, packed + rows * stride, 0.0F);
  return {{packed}, a.rows, a.columns, stride};
}

// Copies b into fp32 panels of [depth, kPanelColumns], and pads the last one with zeros.
inline const float* pack_right(const Matrix b, Scratch& scratch) {
  const int64_t depth = b.rows;
  const int64_t whole = b.columns / kPanelColumns * kPanelColumns;
  float* packed = scratch.floats(round_up(b.columns, kPanelColumns) * depth);
  if (whole < b.columns) std::fill_n(packed + whole * depth, kPanelColumns * depth, 0.0F);
  if (b.column_stride != 1) {
    for (int64_t column = 0; column < b.columns; column += kPanelColumns) {
      transpose_into(b.block(0, column, depth, std::min(kPanelColumns, b.columns - column)),
                     packed + column * depth, kPanelColumns);
    }
    return packed;
  }
  for (int64_t k = 0; k < depth; ++k) {
    const Array row = b.at(k);
    float* to = packed + k * kPanelColumns;
    for (int64_t column = 0; column < whole; column += kPanelColumns) {
      for (int64_t i = 0; i < kPanelColumns; i += kLanes) {
        hn::Store(load(Wide(), row, column + i), Wide(), to + column * depth + i);
      }
    }
    convert(row + whole, {to + whole * depth}, b.columns - whole);
  }
  return packed;
}

template <typename D>
HWY_INLINE Bits<D> bf16_bits(D d, Array from, int64_t index) {
  if (from.dtype != DType::Bf16) return narrow_bf16(d, load(d, from, index));
  return hn::PromoteTo(hn::RebindToUnsigned<D>(),
                       hn::LoadU(hn::Rebind<uint16_t, D>(), static_cast<const uint16_t*>(from.data) + index));
}

// Writes `count` values in bf16, followed by zeros up to `pairs` words.
HWY_INLINE void copy_as_pairs(Array from, int64_t count, float* words, int64_t pairs) {
  const Array halves{words, DType::Bf16};
  if (from.dtype == DType::Bf16) {
    std::memcpy(words, from.data, 2 * count);
  } else {
    convert(from, halves, count);
  }
  std::memset((halves + count).data, 0, 2 * (2 * pairs - count));
}

// Converts `lines` [any, depth] to bf16, two consecutive values to a 32-bit word, and pads it with zeros as
// a PairMultiplier needs. The result is labelled fp32, which is safe because pack_left and pack_right only
// copy it.
inline Matrix pair_up(const Matrix lines, Scratch& scratch) {
  const int64_t depth = lines.columns;
  const int64_t pairs = round_up(ceil_div(depth, 2), PairMultiplier::kPairsAtOnce);
  if (lines.column_stride == 1) {
    const bool aligned = lines.row_stride % 2 == 0 && reinterpret_cast<uintptr_t>(lines.values.data) % 4 == 0;
    if (lines.values.dtype == DType::Bf16 && depth == 2 * pairs && aligned) {
      return {{lines.values.data}, lines.rows, pairs, lines.row_stride / 2};
    }
    const Matrix words = scratch.matrix(lines.rows, pairs);
    for (int64_t row = 0; row < lines.rows; ++row) {
      copy_as_pairs(lines.at(row), depth, row_of(words, row), pairs);
    }
    return words;
  }
  const int64_t stride = spread_stride(lines.rows);
  float* words = scratch.floats(pairs * stride);
  for (int64_t k = 0; k < depth; k += 2) {
    const Array even = lines.at(0, k);
    const Array odd = lines.at(0, std::min(k + 1, depth - 1));
    const uint32_t kept = k + 1 < depth ? ~0U : 0xFFFFU;
    const int64_t ahead = 4 * lines.column_stride;  // The hardware does not foresee the next runs.
    for_each_vector(lines.rows, [&](auto d, int64_t i) HWY_ATTR {
      __builtin_prefetch((even + ahead + i).data);
      __builtin_prefetch((odd + ahead + i).data);
      const auto both = hn::Or(bf16_bits(d, even, i), hn::ShiftLeft<16>(bf16_bits(d, odd, i)));
      const auto word = hn::And(both, hn::Set(hn::RebindToUnsigned<decltype(d)>(), kept));
      hn::StoreU(hn::BitCast(d, word), d, words + k / 2 * stride + i);
    });
  }
  std::fill(words + ceil_div(depth, 2) * stride, words + pairs * stride, 0.0F);
  return {{words}, lines.rows, pairs, 1, stride};
}

// Returns what pack_left would make of pair_up(a), with no whole copy in between.
inline Matrix pack_left_pairs(const Matrix& a, int64_t multiple, Scratch& scratch) {
  constexpr int64_t kDepth = 2 * PairMultiplier::kPairsAtOnce;
  const int64_t pairs = round_up(a.columns, kDepth) / 2;
  const int64_t stride = spread_stride(pairs);
  const int64_t rows = round_up(a.rows, multiple);
  float* packed = scratch.floats(rows * stride);
  if (a.column_stride == 1) {
    for (int64_t row = 0; row < a.rows; ++row) {
      if (row + 2 < a.rows) prefetch_values(a.at(row + 2), a.columns);
      copy_as_pairs(a.at(row), a.columns, packed + row * stride, pairs);
    }
  } else {
    thread_local Scratch words;
    for (int64_t k = 0; k < a.columns; k += kDepth) {
      transpose_into(pair_up(a.block(0, k, a.rows, std::min(kDepth, a.columns - k)), words), packed + k / 2,
                     stride);
    }
  }
  std::fill(packed + a.rows * stride, packed + rows * stride, 0.0F);
  return {{packed}, a.rows, pairs, stride};
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
