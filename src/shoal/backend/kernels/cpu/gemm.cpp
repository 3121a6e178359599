// A blocked matrix product in the style of BLIS. Each thread takes a tile of the output. A packed block of b
// stays in the L2 cache and a strip of a's rows in L1, while a micro-tile of the output is summed in
// registers.
#include "shoal/backend/kernels/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "shoal/backend/kernels/cpu/packed_gemm.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/gemm.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/gemm_packing-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileRows = 768;
constexpr int64_t kTileColumns = 1536;

struct Job : Product {
  // Row r is computed only up to column r + reach. For a symmetric result, the rest is mirrored afterwards.
  int64_t reach = symmetric ? 0 : std::numeric_limits<int32_t>::max();

  Job at(int64_t row, int64_t column) const { return {*this, reach + row - column}; }
};

// Where a block's products go. If the job accumulates, they are added to `before`, which may be `out` itself.
struct Target {
  Matrix before, out;

  Target block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {before.block(row, column, height, width), out.block(row, column, height, width)};
  }
};

// Scales a micro-tile's sums into `to`, which may be smaller than the micro-tile and of any dtype.
HWY_INLINE void store_sums(const float* sums, const Target to, const Job job) {
  for (int64_t row = 0; row < to.out.rows; ++row, sums += kPanelColumns) {
    const Array source = to.before.at(row), target = to.out.at(row);
    for_each_vector(to.out.columns, [&](auto d, int64_t i) HWY_ATTR {
      const auto before = job.accumulate ? load(d, source, i) : hn::Zero(d);
      store(hn::MulAdd(hn::LoadU(d, sums + i), hn::Set(d, job.scale), before), d, target, i);
    });
  }
}

// The microkernels. In each, step() gives the depth of a block, and multiply() computes one micro-tile from
// words() of the packed 32-bit words. A word is a pair of bf16 values if the kernel is paired, and otherwise
// one fp32 value.
template <bool kPairs>
struct OwnKernel {
  static constexpr int64_t kRows = kStripRows;
  static constexpr bool kPaired = kPairs;

  static int64_t step(int64_t depth) {
    return kPairs ? 2 * block_depth(ceil_div(depth, 2)) : block_depth(depth);
  }

  static int64_t words(int64_t depth) { return kPairs ? ceil_div(depth, 2) : depth; }

  static HWY_INLINE void multiply(const Matrix& strip, const float* panel, const Target& to, const Job& job) {
    if (to.out.columns > kLanes) return multiply_vectors<kPanelVectors>(strip, panel, to, job);
    multiply_vectors<1>(strip, panel, to, job);  // As for LoRA's usual ranks.
  }

  template <int64_t kVectors>
  static HWY_INLINE void multiply_vectors(const Matrix& strip, const float* panel, const Target& to,
                                          const Job& job) {
    const Wide d;
    const float* left = row_of(strip, 0);
    const int64_t left_stride = strip.row_stride;
    MicroTile<kStripRows, kVectors, kPairs> tile;
#pragma GCC unroll 4
    for (const float* end = left + strip.columns; left != end; ++left, panel += kPanelColumns) {
      tile.add([&](int64_t row) { return left[row * left_stride]; },
               [&](int64_t column) HWY_ATTR { return hn::Load(d, panel + column); });
    }
    // The usual cases are stored straight from the registers.
    const auto store_whole = [&](DType dtype) HWY_ATTR __attribute__((always_inline)) {
      const Array out{to.out.values.data, dtype};
      const float* before = row_of(to.before, 0);
      const int64_t before_stride = to.before.row_stride, stride = to.out.row_stride;
      const Vector scale = hn::Set(d, job.scale);
      const bool accumulate = job.accumulate;
      tile.for_each([&](int64_t row, int64_t column, Vector sum) HWY_ATTR __attribute__((always_inline)) {
        const Vector start = accumulate ? hn::LoadU(d, before + row * before_stride + column) : hn::Zero(d);
        store(hn::MulAdd(sum, scale, start), d, out, row * stride + column);
      });
    };
    if (to.out.rows == kRows && to.out.columns == kVectors * kLanes &&
        (!job.accumulate || to.before.values.dtype == DType::Fp32)) {
      if (to.out.values.dtype == DType::Fp32) return store_whole(DType::Fp32);
      if (kPairs && to.out.values.dtype == DType::Bf16) return store_whole(DType::Bf16);
    }
    HWY_ALIGN float sums[kRows * kPanelColumns];
    tile.for_each([&](int64_t row, int64_t column, Vector sum)
                      HWY_ATTR { hn::Store(sum, d, sums + row * kPanelColumns + column); });
    store_sums(sums, to, job);
  }
};

struct LibraryKernel {
  static constexpr int64_t kRows = PairMultiplier::kRows;
  static constexpr bool kPaired = true;

  static int64_t step(int64_t depth) { return block_depth(depth, 768, 2 * PairMultiplier::kPairsAtOnce); }

  static int64_t words(int64_t depth) { return round_up(ceil_div(depth, 2), PairMultiplier::kPairsAtOnce); }

  static HWY_INLINE void multiply(const Matrix& strip, const float* panel, const Target& to, const Job& job) {
    HWY_ALIGN float sums[kRows * kPanelColumns];
    job.pairs->multiply(strip.values.data, strip.row_stride, panel, strip.columns, sums);
    store_sums(sums, to, job);
  }
};

HWY_INLINE void prefetch_tile(const Matrix& tile) {
  const int64_t bytes = tile.columns * bytes_of(tile.values.dtype);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto* first = static_cast<const std::byte*>(tile.at(row).data);
    for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, 1);
  }
}

// Kept out of line so that the inner loop has the registers to itself.
template <typename Method>
HWY_NOINLINE void multiply_block(const Matrix left, int64_t words, const float* panels, const Target to,
                                 const Job job, Prefetcher upcoming) {
  const Matrix& out = to.out;
  for (int64_t row = 0; row < out.rows; row += Method::kRows) {
    const int64_t height = std::min(Method::kRows, out.rows - row);
    const int64_t columns = std::min(out.columns, row + height + job.reach);
    for (int64_t column = 0; column < columns; column += kPanelColumns) {
      const Target tile = to.block(row, column, height, std::min(kPanelColumns, out.columns - column));
      prefetch_tile(job.accumulate ? tile.before : tile.out);
      upcoming.advance();
      Method::multiply(left.block(row, 0, height, words), panels + column * left.columns, tile, job);
    }
  }
}

// A packed block of b gets about a third of the L2 cache, which must also hold the source of the next block.
int64_t block_columns(int64_t column_bytes) {
  static const int64_t room = std::clamp<int64_t>(core_cache_bytes() / 3, 256 << 10, 512 << 10);
  return std::max<int64_t>(1, room / column_bytes / kPanelColumns) * kPanelColumns;
}

// All kinds of product share these buffers.
std::array<Scratch, 3>& tile_scratch() {
  thread_local std::array<Scratch, 3> buffers;
  return buffers;
}

// The right operand is a Matrix or a PackedView. These give a block's panels, and the memory that it lies in.
template <typename Method>
const float* panels_of(const Matrix& block, Scratch& scratch) {
  thread_local Scratch words;
  return pack_right(Method::kPaired ? pair_up(block.transposed(), words).transposed() : block, scratch);
}

template <typename Method>
const float* panels_of(const PackedView& block, Scratch& scratch) {
  return kernels::unpack_panels(block, Method::kPaired, scratch);
}

Matrix memory_of(const Matrix& block) { return block; }

// A row for each stored panel, as 16-bit values.
Matrix memory_of(const PackedView& block) {
  const PackedMatrix& matrix = *block.matrix;
  const int64_t first = block.first_input - block.first_input % kUsualGroup;
  const int64_t bytes = matrix.bytes_before(block.first_input + block.inputs()) - matrix.bytes_before(first);
  return {{matrix.panel(block.first_output, first).data, DType::Bf16},
          ceil_div(block.first_output % kPanelColumns + block.outputs(), kPanelColumns),
          bytes / 2,
          matrix.panel_bytes() / 2};
}

template <typename Method, typename Right>
void multiply_tile(const Matrix& a, const Right& b, const Matrix& out, Job job) {
  auto& [left_scratch, right_scratch, sum_scratch] = tile_scratch();
  const int64_t step = Method::step(a.columns);
  const int64_t columns = std::min(out.columns, out.rows + job.reach);
  const int64_t widest = block_columns(step * (Method::kPaired ? 2 : 4));
  const auto block_of_b = [&](int64_t k, int64_t column) {
    return b.block(k, column, std::min(step, b.rows - k), std::min(widest, columns - column));
  };
  // A 16-bit result is accumulated in fp32 across blocks, so that it is rounded only once.
  const bool via_fp32 = out.values.dtype != DType::Fp32 && step < a.columns;
  const Matrix sums = via_fp32 ? sum_scratch.matrix(out.rows, out.columns) : out;
  for (int64_t k = 0; k < a.columns; k += step, job.accumulate = true) {
    const int64_t depth = std::min(step, a.columns - k);
    const Target target{k == 0 ? out : sums, k + depth == a.columns ? out : sums};
    const Matrix left = (Method::kPaired ? pack_left_pairs : pack_left)(a.block(0, k, a.rows, depth),
                                                                        Method::kRows, left_scratch);
    for (int64_t column = 0; column < columns; column += widest) {
      const Right right = block_of_b(k, column);
      const int64_t micro_tiles = ceil_div(out.rows, Method::kRows) * ceil_div(right.columns, kPanelColumns);
      Prefetcher upcoming;
      if (k + step < a.columns) upcoming = {memory_of(block_of_b(k + step, 0)), micro_tiles};
      if (column + widest < columns) upcoming = {memory_of(block_of_b(k, column + widest)), micro_tiles};
      multiply_block<Method>(left, Method::words(depth), panels_of<Method>(right, right_scratch),
                             target.block(0, column, out.rows, right.columns), job.at(0, column), upcoming);
    }
  }
}

// Chooses the fewest tiles that keep the threads evenly busy, since each tile packs its operands again.
std::pair<int64_t, int64_t> tile_shape(int64_t rows, int64_t columns, int64_t strip_rows, int64_t threads) {
  constexpr int64_t kSmallestSide = 64;
  int64_t down = ceil_div(rows, kTileRows);
  int64_t across = ceil_div(columns, kTileColumns);
  const auto shape = [&](int64_t tiles_down, int64_t tiles_across) {
    return std::pair(round_up(ceil_div(rows, tiles_down), strip_rows),
                     round_up(ceil_div(columns, tiles_across), kPanelColumns));
  };
  // Rounding to whole panels can make tiles unequal, so the sides alone do not show which cut is better.
  const auto work = [&](int64_t tiles_down, int64_t tiles_across) {
    constexpr int64_t kPackingCost = 40;  // Of one value, in multiply-adds.
    const auto [height, width] = shape(tiles_down, tiles_across);
    return (height * width + kPackingCost * (height + width)) * tiles_down * tiles_across;
  };
  while (8 * down * across < 7 * round_up(down * across, threads) &&
         std::max(rows / down, columns / across) > kSmallestSide) {
    ++(work(down + 1, across) < work(down, across + 1) ? down : across);
  }
  return shape(down, across);
}

template <typename Method, typename Right>
void multiply_tiles(const Matrix& a, const Right& b, const Matrix& out, const Job& job) {
  // The work of a symmetric result's tiles is unequal, so it takes more of them to keep several threads busy.
  const int64_t threads = thread_count() * (job.symmetric && thread_count() > 1 ? 4 : 1);
  const auto shape = tile_shape(out.rows, out.columns, Method::kRows, threads);
  const int64_t across = ceil_div(out.columns, shape.second);
  parallel_for(ceil_div(out.rows, shape.first) * across, [&](int64_t tile) {
    const int64_t row = tile / across * shape.first;
    const int64_t column = tile % across * shape.second;
    const int64_t height = std::min(shape.first, out.rows - row);
    const int64_t width = std::min(shape.second, out.columns - column);
    if (column >= row + height + job.reach) return;
    multiply_tile<Method>(a.block(row, 0, height, a.columns), b.block(0, column, b.rows, width),
                          out.block(row, column, height, width), job.at(row, column));
    if constexpr (std::is_same_v<Method, LibraryKernel>) job.pairs->release();
  });
}

// Fills rows [begin, end) above the diagonal from the matching columns below it.
void mirror(const Matrix& out, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = row + 1; column < end; ++column) {
      row_of(out, row)[column] = row_of(out, column)[row];
    }
  }
  if (end == out.rows) return;
  transpose_into(out.block(end, begin, out.rows - end, end - begin).transposed(), row_of(out, begin) + end,
                 out.row_stride);
}

bool has_paired_kernels() {
#if HWY_ARCH_X86
  return kCanDotPairs && is_amd() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

template <typename Right>
auto tiles_for(const Product& product) {
  // The widths differ only if a narrower instruction set was forced.
  if (product.in_bf16 && product.pairs != nullptr && kPanelColumns == PairMultiplier::kColumns) {
    return multiply_tiles<LibraryKernel, Right>;
  }
  return product.in_bf16 && has_paired_kernels() ? multiply_tiles<OwnKernel<kCanDotPairs>, Right>
                                                 : multiply_tiles<OwnKernel<false>, Right>;
}

template <typename Right>
void multiply_matrices(const Matrix& a, const Right& b, const Matrix& out, const Product& product) {
  if (out.rows == 0 || out.columns == 0) return;
  if (a.columns == 0) {
    for (int64_t row = 0; row < out.rows && !product.accumulate; ++row) {
      std::memset(out.at(row).data, 0, out.columns * bytes_of(out.values.dtype));
    }
    return;
  }
  tiles_for<Right>(product)(a, b, out, {product});
  if (!product.symmetric) return;
  parallel_blocks(out.rows, kLineFloats, [&](int64_t begin, int64_t end) { mirror(out, begin, end); });
}

void dense_gemm(const Matrix& a, const Matrix& b, const Matrix& out, const Product& product) {
  multiply_matrices(a, b, out, product);
}

void packed_gemm(const Matrix& a, const PackedView& b, const Matrix& out, const Product& product) {
  multiply_matrices(a, b, out, product);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(has_paired_kernels);
HWY_EXPORT(dense_gemm);
HWY_EXPORT(packed_gemm);

bool has_paired_kernels() { return HWY_DYNAMIC_DISPATCH(has_paired_kernels)(); }

void gemm(const Matrix& a, const Matrix& b, const Matrix& out, const Product& product) {
  HWY_DYNAMIC_DISPATCH(dense_gemm)(a, b, out, product);
}

void gemm(const Matrix& a, const PackedView& b, const Matrix& out, const Product& product) {
  HWY_DYNAMIC_DISPATCH(packed_gemm)(a, b, out, product);
}

}  // namespace shoal::kernels
#endif
