#include "shoal/backend/kernels/cpu/packed_matrix.h"

#include <algorithm>

#include "shoal/backend/kernels/cpu/quantized_panels.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/error.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/packed_matrix.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// The inputs are summed in blocks of at most this many, and then the blocks' sums are added in order.
constexpr int64_t kBlockDepth = 640;
// The number of tokens whose block of inputs stays in the L2 cache while it is multiplied by every panel.
constexpr int64_t kBandTokens = 96;
// With this many tokens, converting a block to fp32 once is faster than converting it again for every strip.
constexpr int64_t kWideningTokens = 19;

int64_t panel_width() { return kPanelColumns; }

// AMD's cores convert to fp32 in pipes that multiply-adds leave idle, and their caches tolerate any stride.
// So copying weights or activations first would only cost time there.
bool multiplies_in_place() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// `rows` must lie within one panel, and `to` is the address of the first of them in it.
void pack_panel(const Matrix& rows, Array to) {
  constexpr int64_t kSteps = 64;
  HWY_ALIGN float lines[kSteps * kPanelColumns];
  for (int64_t first = 0; first < rows.columns; first += kSteps) {
    Matrix part = rows.block(0, first, rows.rows, std::min(kSteps, rows.columns - first)).transposed();
    if (part.column_stride != 1) {
      transpose_into(part, lines, kPanelColumns);
      part = {{lines}, part.rows, part.columns, kPanelColumns};
    }
    for (int64_t k = 0; k < part.rows; ++k) {
      convert(part.at(k), to + (first + k) * kPanelColumns, part.columns);
    }
  }
}

void unpack_row(const PackedMatrix& matrix, int64_t output, float* to) {
  const Array from = matrix.panel(output) + output % kPanelColumns;
  for (int64_t k = 0; k < matrix.inputs; ++k) to[k] = hn::GetLane(load(Single(), from, k * kPanelColumns));
}

int64_t block_depth(const PackedMatrix& matrix) {
  return round_up(ceil_div(matrix.inputs, ceil_div(matrix.inputs, kBlockDepth)), 16);
}

// A range of inputs in one panel, or in several panels that are `spacing` outputs apart.
struct Block {
  void* weights;
  int64_t first_input, depth;
  int64_t inputs, spacing;
  bool continues = first_input > 0;  // Whether to add to the sums of earlier blocks.
};

// The inner loop of every unquantized product. Its template arguments change the speed but never the result.
template <DType kDType, int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_tile(const TokenRows& x, int64_t first_row, const Block& block,
                                Lookahead& lookahead, float* sums, int64_t sums_stride) {
  constexpr int64_t kSteps = 4;
  constexpr int64_t kLines =
      kPanels > 1 ? 0 : ceil_div(kSteps * kPanelColumns * bytes_of(kDType), kCacheLine);
  const Wide d;
  const float* rows[kRows];
  for (int64_t row = 0; row < kRows; ++row) rows[row] = x.row(first_row + row) + block.first_input;
  const int64_t depth = block.depth;
  const int64_t distance = block.spacing * block.inputs;
  Array weights{block.weights, kDType};
  Lookahead ahead = lookahead;

  MicroTile<kRows, kPanels * kPanelVectors> tile;
  // Inlining is forced for the instruction sets that widen fp16 in many steps.
  const auto add = [&](int64_t k, int64_t step) HWY_ATTR __attribute__((always_inline)) {
    tile.add([&](int64_t row) { return rows[row][k + step]; },
             [&](int64_t column) HWY_ATTR __attribute__((always_inline)) {
               return load(d, weights + column / kPanelColumns * distance,
                           step * kPanelColumns + column % kPanelColumns);
             });
  };
  int64_t k = 0;
  for (; k + kSteps <= depth; k += kSteps, weights = weights + kSteps * kPanelColumns) {
    for (int64_t line = 0; line < kLines; ++line, ahead.address += ahead.step) {
      __builtin_prefetch(ahead.address, 0, 2);
    }
#pragma GCC unroll 4
    for (int64_t step = 0; step < kSteps; ++step) add(k, step);
  }
  for (; k < depth; ++k, weights = weights + kPanelColumns) add(k, 0);

  lookahead = ahead;
  const bool continues = block.continues;
  const int64_t spacing = block.spacing;
  tile.for_each([&](int64_t row, int64_t column, Vector sum) HWY_ATTR {
    float* to = sums + row * sums_stride + column / kPanelColumns * spacing + column % kPanelColumns;
    hn::StoreU(continues ? hn::Add(hn::LoadU(d, to), sum) : sum, d, to);
  });
}

// Copies a range of each token's inputs into a compact buffer. In most models the rows lie a power of two
// apart, so they would evict each other from the caches.
TokenRows compact(const TokenRows& x, int64_t first_input, int64_t depth) {
  if (multiplies_in_place()) return {x.values + first_input, x.stride, x.count, x.picks};
  thread_local Scratch scratch;
  const int64_t stride = round_up(depth, 32) + 16;
  float* copy = scratch.floats(x.count * stride);
  for (int64_t row = 0; row < x.count; ++row) {
    std::copy_n(x.row(row) + first_input, depth, copy + row * stride);
  }
  return {copy, stride, x.count};
}

template <DType kDType>
HWY_NOINLINE float* widen(void* weights, int64_t depth) {
  thread_local Scratch scratch;
  float* wide = scratch.floats(kBlockDepth * kPanelColumns);
#pragma GCC unroll 4
  for (int64_t i = 0; i < depth * kPanelColumns; i += kLanes) {
    hn::Store(load(Wide(), {weights, kDType}, i), Wide(), wide + i);
  }
  return wide;
}

// The compute-bound case: every strip of tokens is multiplied by a block of weights while that is in the
// cache.
template <DType kDType, DType kMultiplied>
void multiply_band(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                   Array upcoming) {
  const Strips strips(x.count);
  const int64_t step = block_depth(matrix);
  const int64_t ahead_step = ceil_div(kCacheLine * bytes_of(kDType) / bytes_of(kMultiplied), strips.count());
  for (int64_t input = 0; input < matrix.inputs; input += step) {
    const int64_t depth = std::min(step, matrix.inputs - input);
    const TokenRows near = compact(x, input, depth);
    for (int64_t column = 0; column < sums.columns; column += kPanelColumns) {
      const Array weights = matrix.panel(first + column, input);
      Array next = upcoming.data == nullptr ? weights : upcoming;
      if (input + step < matrix.inputs) next = matrix.panel(first, input + step);
      if (column + kPanelColumns < sums.columns) next = weights + matrix.inputs * kPanelColumns;
      void* const values = kDType == kMultiplied ? weights.data : widen<kDType>(weights.data, depth);
      const Block block{values, 0, depth, matrix.inputs, 0, input > 0};
      Lookahead lookahead{static_cast<const std::byte*>(next.data), ahead_step};
      for (int64_t strip = 0; strip < strips.count(); ++strip) {
        const int64_t row = strips.first_row(strip);
        with_height(strips.height(strip), [&](auto height) HWY_ATTR {
          multiply_tile<kMultiplied, height(), 1>(near, row, block, lookahead, row_of(sums, row) + column,
                                                  sums.row_stride);
        });
      }
    }
  }
}

// The memory-bound case, for one or two tokens. It reads kRuns long runs of panels side by side and leaves
// prefetching to the hardware. A core gets about 1.5 times the bandwidth of a single run that way, and
// software prefetches slow it down.
template <DType kDType, int64_t kRows, int64_t kRuns>
void multiply_runs(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums) {
  const int64_t step = block_depth(matrix);
  const int64_t run = sums.columns / (kRuns * kPanelColumns) * kPanelColumns;
  for (int64_t column = 0; column < run; column += kPanelColumns) {
    for (int64_t input = 0; input < matrix.inputs; input += step) {
      const Block block{matrix.panel(first + column, input).data, input,
                        std::min(step, matrix.inputs - input), matrix.inputs, run};
      Lookahead none{static_cast<const std::byte*>(block.weights), 0};
      multiply_tile<kDType, kRows, kRuns>(x, 0, block, none, row_of(sums, 0) + column, sums.row_stride);
    }
  }
  if constexpr (kRuns > 1) {
    const int64_t done = kRuns * run;
    multiply_runs<kDType, kRows, kRuns / 2>(x, matrix, first + done,
                                            sums.block(0, done, kRows, sums.columns - done));
  }
}

template <DType kDType>
void multiply_any(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                  Array upcoming) {
  if (x.count == 1) return multiply_runs<kDType, 1, 4>(x, matrix, first, sums);
  if (x.count == 2) return multiply_runs<kDType, 2, 2>(x, matrix, first, sums);
  const int64_t band = round_up(ceil_div(x.count, ceil_div(x.count, kBandTokens)), kStripRows);
  for (int64_t row = 0; row < x.count; row += band) {
    const int64_t height = std::min(band, x.count - row);
    const auto multiply = height < kWideningTokens || multiplies_in_place()
                              ? multiply_band<kDType, kDType>
                              : multiply_band<kDType, DType::Fp32>;
    multiply(x.part(row, height), matrix, first, sums.block(row, 0, height, sums.columns),
             row + band < x.count ? matrix.panel(first) : upcoming);
  }
}

void multiply_panels(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming) {
  with_dtype(matrix.values.dtype,
             [&](auto dtype) HWY_ATTR { multiply_any<dtype()>(x, matrix, first, sums, upcoming); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(panel_width);
HWY_EXPORT(pack_panel);
HWY_EXPORT(unpack_row);
HWY_EXPORT(multiply_panels);

namespace {

void check_format(const PackedMatrix& matrix) {
  ensure(matrix.panel_width == panel_width(), "the weights were packed for another instruction set");
}

}  // namespace

int64_t panel_width() { return HWY_DYNAMIC_DISPATCH(panel_width)(); }

void pack_rows(const Matrix& rows, int64_t first, const PackedMatrix& matrix) {
  check_format(matrix);
  const int64_t width = matrix.panel_width;
  const int64_t skipped = first % width;
  // Each task fills about one huge page, since threads that fault on the same new page wait for each other.
  const int64_t task_rows =
      round_up(std::min(ceil_div(1 << 20, matrix.inputs), ceil_div(rows.rows + 1, thread_count())), width);
  parallel_blocks(skipped + rows.rows, task_rows, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; panel += width) {
      const int64_t row = std::max(panel, skipped) - skipped;
      const int64_t count = std::min(panel + width, end) - skipped - row;
      const Matrix part = rows.block(row, 0, count, rows.columns);
      if (matrix.quant_config) {
        quantized::pack_panel(part, first + row, matrix);
      } else {
        HWY_DYNAMIC_DISPATCH(pack_panel)(part, matrix.panel(first + row) + (first + row) % width);
      }
    }
  });
}

void unpack_rows(const PackedMatrix& matrix, std::span<const int64_t> ids, const Matrix& out) {
  check_format(matrix);
  const auto unpack = matrix.quant_config ? quantized::unpack_row : HWY_DYNAMIC_DISPATCH(unpack_row);
  parallel_blocks(std::ssize(ids), 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) unpack(matrix, ids[i], row_of(out, i));
  });
}

TokenRows prepare_tokens(const Matrix& x, const PackedMatrix& matrix, Scratch& scratch) {
  if (!matrix.quant_config) return {row_of(x, 0), x.row_stride, x.rows};
  constexpr int64_t kTaskValues = 16 << 10;
  const QuantConfig quant_config = *matrix.quant_config;
  const Matrix rounded = scratch.matrix(
      x.rows, quant_config.groups(x.columns) * quantized::rounded_group_floats(quant_config.group));
  parallel_blocks(x.rows, ceil_div(kTaskValues, x.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      quantized::round_row(row_of(x, row), x.columns, quant_config, row_of(rounded, row));
    }
  });
  return {row_of(rounded, 0), rounded.row_stride, x.rows};
}

void multiply_panels(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming) {
  check_format(matrix);
  if (matrix.quant_config) return quantized::multiply_panels(x, matrix, first, sums, upcoming);
  HWY_DYNAMIC_DISPATCH(multiply_panels)(x, matrix, first, sums, upcoming);
}

}  // namespace shoal::kernels
#endif
