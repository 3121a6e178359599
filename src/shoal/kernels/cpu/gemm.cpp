// Each thread takes a tile of the output and works through it in blocks, packing both operands to fp32. A
// block of b stays in the L2 cache and a strip of a in L1, while a patch of the output is summed in
// registers.
#include "shoal/kernels/cpu/gemm.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "shoal/base/parallel.h"
#include "shoal/kernels/cpu/scratch.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/kernels/cpu/gemm.cpp"
#include <hwy/foreach_target.h>
#include "shoal/kernels/cpu/patch-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockDepth = 320;
constexpr int64_t kBlockColumns = 192;
constexpr int64_t kTileRows = 768;
constexpr int64_t kTileColumns = 1536;
constexpr int64_t kLineFloats = 16;

struct Job {
  bool accumulate;
  float scale;
  // Row r is needed only up to column r + this, when the rest is to be mirrored.
  int64_t reach = std::numeric_limits<int32_t>::max();

  Job at(int64_t row, int64_t column) const { return {accumulate, scale, reach + row - column}; }
};

// Strips of kStripRows rows. They keep the source's orientation, so packing never transposes.
struct PackedStrips {
  const float* values;
  int64_t strip_stride, row_stride, depth_stride;
};

PackedStrips pack_strips(const Matrix& a, Scratch& scratch) {
  const int64_t depth = a.columns;
  const int64_t rows = round_up(a.rows, kStripRows);
  if (a.column_stride == 1) {
    const int64_t stride = round_up(depth, kLineFloats);
    float* packed = scratch.floats(rows * stride);
    for (int64_t row = 0; row < a.rows; ++row) convert(a.at(row), {packed + row * stride}, depth);
    std::fill(packed + a.rows * stride, packed + rows * stride, 0.0F);
    return {packed, kStripRows * stride, stride, 1};
  }
  // Reads several steps of the depth at once, so that each strip is written in whole cache lines.
  constexpr int64_t kSteps = 8;
  float* packed = scratch.floats(rows * depth);
  HWY_ALIGN float lines[kSteps][kTileRows];
  for (int64_t first = 0; first < depth; first += kSteps) {
    const int64_t steps = std::min(kSteps, depth - first);
    for (int64_t k = 0; k < steps; ++k) {
      convert(a.at(0, first + k), {lines[k]}, a.rows);
      std::fill(lines[k] + a.rows, lines[k] + rows, 0.0F);
    }
    for (int64_t row = 0; row < rows; row += kStripRows) {
      float* strip = packed + row * depth + first * kStripRows;
      for (int64_t k = 0; k < steps; ++k) {
        std::memcpy(strip + k * kStripRows, lines[k] + row, kStripRows * sizeof(float));
      }
    }
  }
  return {packed, kStripRows * depth, 1, kStripRows};
}

// Panels of [depth, kPanelColumns]; the last is padded with zeros.
const float* pack_panels(const Matrix b, Scratch& scratch) {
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

// One strip times one panel, into a whole patch of kStripRows x kPanelColumns.
HWY_INLINE void multiply_patch(const float* strip, const PackedStrips& layout, const float* panel,
                               int64_t depth, float* out, int64_t out_stride, const Job& job) {
  const Wide d;
  Patch<kStripRows, kPanelVectors> patch;
  patch.for_each([&](int64_t row, int64_t column, Vector)
                     HWY_ATTR { __builtin_prefetch(out + row * out_stride + column + kLanes - 1, 1); });
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, strip += layout.depth_stride, panel += kPanelColumns) {
    patch.add([&](int64_t row) { return strip[row * layout.row_stride]; },
              [&](int64_t column) HWY_ATTR { return hn::Load(d, panel + column); });
  }
  patch.for_each([&](int64_t row, int64_t column, Vector sum) HWY_ATTR {
    float* to = out + row * out_stride + column;
    hn::StoreU(hn::MulAdd(sum, hn::Set(d, job.scale), job.accumulate ? hn::LoadU(d, to) : hn::Zero(d)), d,
               to);
  });
}

void copy_matrix(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < from.rows; ++row) convert(from.at(row), to.at(row), from.columns);
}

// Kept out of line so that the inner loop has the registers to itself.
HWY_NOINLINE void multiply_block(const PackedStrips strips, const float* panels, int64_t depth,
                                 const Matrix out, const Job job) {
  HWY_ALIGN float edge[kStripRows * kPanelColumns] = {};
  const float* strip = strips.values;
  for (int64_t row = 0; row < out.rows; row += kStripRows, strip += strips.strip_stride) {
    const int64_t height = std::min(kStripRows, out.rows - row);
    const int64_t columns = std::min(out.columns, row + height + job.reach);
    for (int64_t column = 0; column < columns; column += kPanelColumns) {
      const int64_t width = std::min(kPanelColumns, out.columns - column);
      const float* panel = panels + column * depth;
      if (height == kStripRows && width == kPanelColumns) {
        multiply_patch(strip, strips, panel, depth, row_of(out, row) + column, out.row_stride, job);
        continue;
      }
      const Matrix target = out.block(row, column, height, width);
      const Matrix patch{{edge}, height, width, kPanelColumns};
      if (job.accumulate) copy_matrix(target, patch);
      multiply_patch(strip, strips, panel, depth, edge, kPanelColumns, job);
      copy_matrix(patch, target);
    }
  }
}

void multiply_tile(const Matrix& a, const Matrix& b, const Matrix& out, Job job) {
  thread_local Scratch strip_scratch, panel_scratch, sum_scratch;
  const bool narrow = out.values.dtype != DType::Fp32;
  const Matrix sums = narrow ? sum_scratch.matrix(out.rows, out.columns) : out;
  if (narrow && job.accumulate) copy_matrix(out, sums);
  const int64_t step = round_up(ceil_div(a.columns, ceil_div(a.columns, kBlockDepth)), 8);
  for (int64_t k = 0; k < a.columns; k += step, job.accumulate = true) {
    const int64_t depth = std::min(step, a.columns - k);
    const PackedStrips strips = pack_strips(a.block(0, k, a.rows, depth), strip_scratch);
    for (int64_t column = 0; column < std::min(out.columns, out.rows + job.reach); column += kBlockColumns) {
      const int64_t width = std::min(kBlockColumns, out.columns - column);
      const float* panels = pack_panels(b.block(k, column, depth, width), panel_scratch);
      multiply_block(strips, panels, depth, sums.block(0, column, out.rows, width), job.at(0, column));
    }
  }
  if (narrow) copy_matrix(sums, out);
}

// As few tiles as keep that many threads evenly busy, since each tile packs its operands again.
std::pair<int64_t, int64_t> tile_shape(int64_t rows, int64_t columns, int64_t threads) {
  constexpr int64_t kSmallestSide = 64;
  int64_t down = ceil_div(rows, kTileRows);
  int64_t across = ceil_div(columns, kTileColumns);
  while (8 * down * across < 7 * round_up(down * across, threads) &&
         std::max(rows / down, columns / across) > kSmallestSide) {
    ++(rows / down > columns / across ? down : across);
  }
  return {round_up(ceil_div(rows, down), kStripRows), round_up(ceil_div(columns, across), kPanelColumns)};
}

void multiply_tiles(const Matrix& a, const Matrix& b, const Matrix& out, const Job& job, int64_t threads) {
  const auto shape = tile_shape(out.rows, out.columns, threads);
  const int64_t across = ceil_div(out.columns, shape.second);
  parallel_for(ceil_div(out.rows, shape.first) * across, [&](int64_t tile) {
    const int64_t row = tile / across * shape.first;
    const int64_t column = tile % across * shape.second;
    const int64_t height = std::min(shape.first, out.rows - row);
    const int64_t width = std::min(shape.second, out.columns - column);
    if (column >= row + height + job.reach) return;
    multiply_tile(a.block(row, 0, height, a.columns), b.block(0, column, b.rows, width),
                  out.block(row, column, height, width), job.at(row, column));
  });
}

void gemm(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate, float scale) {
  multiply_tiles(a, b, out, {accumulate, scale}, thread_count());
}

// Copies what lies below the diagonal in these columns to the rows of the same numbers.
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

void gemm_symmetric(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate, float scale) {
  // The tiles' work is unequal, so it takes more of them to keep several threads busy.
  multiply_tiles(a, b, out, {accumulate, scale, 0}, thread_count() == 1 ? 1 : 4 * thread_count());
  parallel_blocks(out.rows, kLineFloats, [&](int64_t begin, int64_t end) { mirror(out, begin, end); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(gemm);
HWY_EXPORT(gemm_symmetric);

void gemm(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate, float scale) {
  if (out.rows == 0 || out.columns == 0) return;
  if (a.columns > 0) return HWY_DYNAMIC_DISPATCH(gemm)(a, b, out, accumulate, scale);
  for (int64_t row = 0; row < out.rows && !accumulate; ++row) {
    std::memset(out.at(row).data, 0, out.columns * bytes_of(out.values.dtype));
  }
}

void gemm_symmetric(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate, float scale) {
  if (out.rows == 0 || a.columns == 0) return gemm(a, b, out, accumulate, scale);
  HWY_DYNAMIC_DISPATCH(gemm_symmetric)(a, b, out, accumulate, scale);
}

}  // namespace shoal::kernels
#endif
