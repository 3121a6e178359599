#include "shoal/backend/kernels/cpu/packed_matrix.h"

#include <algorithm>
#include <type_traits>

#include "shoal/backend/kernels/cpu/quantized_panels.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/error.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/packed_matrix.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/compressed_panels-inl.h"
#include "shoal/backend/kernels/cpu/gemm_packing-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// The number of tokens whose block of inputs stays in the L2 cache while it is multiplied by every panel.
constexpr int64_t kBandTokens = 96;

int64_t panel_width() { return kPanelColumns; }

// AMD's cores convert to fp32 in pipes that multiply-adds leave idle, and their caches tolerate any stride.
// So copying weights or activations first would only cost time there.
bool multiplies_in_place() { return is_amd(); }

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

// A range of inputs in one panel, or in several panels that are `spacing` outputs apart.
struct Block {
  const PackedMatrix& matrix;
  int64_t output, input, depth;
  int64_t spacing = 0;
  bool continues = input > 0;  // Whether to add to the sums of earlier blocks.

  Array weights() const { return matrix.panel(output, input); }

  HWY_INLINE void store(Vector sum, float* row, int64_t column) const {
    float* to = row + column / kPanelColumns * spacing + column % kPanelColumns;
    hn::StoreU(continues ? hn::Add(hn::LoadU(Wide(), to), sum) : sum, Wide(), to);
  }
};

// Each way of storing weights has a class with the inner loop of its products. They all add in the same
// order, and their template arguments change the speed but never the result. `x` starts at the block's first
// input.
template <DType kDType, bool kPairs = false>
struct FloatPanels {
  static constexpr int64_t kBits = 8 * bytes_of(kDType);

  // Whether converting a block to fp32 once is faster than converting it again for every strip.
  static bool widens(int64_t tokens) { return tokens >= 19 && !multiplies_in_place(); }

  template <int64_t kRows, int64_t kPanels>
  static HWY_NOINLINE void multiply(const TokenRows& x, int64_t first_row, const Block block,
                                    Lookahead& lookahead, const Matrix& sums) {
    constexpr int64_t kSteps = 4;
    constexpr int64_t kLines = kPanels > 1 ? 0 : ceil_div(kSteps * kPanelColumns * kBits / 8, kCacheLine);
    const float* rows[kRows];
    for (int64_t row = 0; row < kRows; ++row) rows[row] = x.row(first_row + row);
    const int64_t distance = block.spacing * block.matrix.inputs;
    Array weights{block.weights().data, kDType};
    Lookahead ahead = lookahead;

    MicroTile<kRows, kPanels * kPanelVectors, kPairs> tile;
    // Inlining is forced for the instruction sets that widen fp16 in many steps.
    const auto add = [&](int64_t k, int64_t step) HWY_ATTR __attribute__((always_inline)) {
      tile.add([&](int64_t row) { return rows[row][k + step]; },
               [&](int64_t column) HWY_ATTR __attribute__((always_inline)) {
                 return load(Wide(), weights + column / kPanelColumns * distance,
                             step * kPanelColumns + column % kPanelColumns);
               });
    };
    int64_t k = 0;
    for (; k + kSteps <= block.depth; k += kSteps, weights = weights + kSteps * kPanelColumns) {
      ahead.prefetch(kLines);
#pragma GCC unroll 4
      for (int64_t step = 0; step < kSteps; ++step) add(k, step);
    }
    for (; k < block.depth; ++k, weights = weights + kPanelColumns) add(k, 0);

    lookahead = ahead;
    float* const first = row_of(sums, first_row);
    const int64_t stride = sums.row_stride;
    tile.for_each([&](int64_t row, int64_t column, Vector sum)
                      HWY_ATTR { block.store(sum, first + row * stride, column); });
  }

  static HWY_NOINLINE void widen(const Block& block, float* to) {
    const Array weights{block.weights().data, kDType};
    const int64_t count = block.depth * kPanelColumns;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += kLanes) hn::Store(load(Wide(), weights, i), Wide(), to + i);
  }
};

#if SHOAL_COMPRESSES
struct CompressedPanels {
  static constexpr int64_t kBits = 12;

  static bool widens(int64_t tokens) { return tokens > kStripRows * (multiplies_in_place() ? 6 : 1); }

  template <int64_t kRows, int64_t kPanels>
  static HWY_NOINLINE void multiply(const TokenRows& x, int64_t first_row, const Block block,
                                    Lookahead& lookahead, const Matrix& sums) {
    constexpr int64_t kPairs = kPanels * kVectorPairs;
    const float* rows[kRows];
    for (int64_t row = 0; row < kRows; ++row) rows[row] = x.row(first_row + row);
    Decompressor panels[kPanels];
    for (int64_t i = 0; i < kPanels; ++i) {
      panels[i] = {block.matrix, block.output + i * block.spacing, block.input};
    }
    Lookahead ahead = lookahead;

    MicroTile<kRows, 2> tiles[kPairs];
    for (int64_t k = 0; k < block.depth; k += kCompressedGroup) {
      ahead.prefetch(kPanels > 1 ? 0 : 3 * kVectorPairs);
#pragma GCC unroll 8
      for (int64_t pair = 0; pair < kPairs; ++pair) {
        Halves values[kCompressedGroup];
        panels[pair / kVectorPairs].read(pair % kVectorPairs, values);
#pragma GCC unroll 4
        for (int64_t step = 0; step < kCompressedGroup; ++step) {
          tiles[pair].add([&](int64_t row) { return rows[row][k + step]; },
                          [&](int64_t column) HWY_ATTR { return half_of(values[step], column > 0); });
        }
      }
    }

    lookahead = ahead;
    float* const first = row_of(sums, first_row);
    const int64_t stride = sums.row_stride;
#pragma GCC unroll 8
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      tiles[pair].for_each([&](int64_t row, int64_t column, Vector sum) HWY_ATTR {
        block.store(sum, first + row * stride, pair * kHalfLanes + column);
      });
    }
  }

  static HWY_NOINLINE void widen(const Block& block, float* to) {
    decompress({block.matrix, block.output, block.input}, block.depth, to);
  }
};
#endif

// A paired matrix as one of half as many inputs, whose 32-bit words are labelled fp32.
PackedMatrix words_of(const PackedMatrix& paired) {
  return {{paired.values.data}, paired.outputs, paired.inputs / 2, paired.panel_width};
}

// Calls body(panels), with the class for the matrix.
template <typename Body>
HWY_INLINE void with_panels(const PackedMatrix& matrix, const Body& body) {
#if SHOAL_COMPRESSES
  if (matrix.outliers != nullptr) return body(CompressedPanels());
#endif
  with_dtype(matrix.values.dtype, [&](auto dtype) HWY_ATTR { body(FloatPanels<dtype()>()); });
}

// Returns a block of one panel as a whole fp32 matrix, which is valid until this thread's next call.
template <typename Panels>
PackedMatrix widened(const Block& block) {
  thread_local Scratch scratch;
  float* wide = scratch.floats(kBlockDepth * kPanelColumns);
  Panels::widen(block, wide);
  return {{wide}, kPanelColumns, block.depth, kPanelColumns};
}

void unpack_row(const PackedMatrix& matrix, int64_t output, float* to) {
  const auto copy = [&](const PackedMatrix& source, int64_t row, float* values) HWY_ATTR {
    const Array from = source.panel(row) + row % kPanelColumns;
    for (int64_t k = 0; k < source.inputs; ++k)
      values[k] = hn::GetLane(load(Single(), from, k * kPanelColumns));
  };
  if (matrix.is_paired) {
    thread_local Scratch scratch;
    float* words = scratch.floats(matrix.inputs / 2);
    copy(words_of(matrix), output, words);
    return convert({words, DType::Bf16}, {to}, matrix.inputs);
  }
  if (matrix.outliers == nullptr) return copy(matrix, output, to);
#if SHOAL_COMPRESSES
  constexpr int64_t kDepth = 64;  // That much stays in the L1 cache.
  for (int64_t input = 0; input < matrix.inputs; input += kDepth) {
    const Block block{matrix, output, input, std::min(kDepth, matrix.inputs - input)};
    copy(widened<CompressedPanels>(block), output % kPanelColumns, to + input);
  }
#endif
}

TokenRows from_input(const TokenRows& x, int64_t input) {
  return {x.values + input, x.stride, x.count, x.picks};
}

// Copies a range of each token's inputs into a compact buffer. In most models the rows lie a power of two
// apart, so they would evict each other from the caches.
TokenRows compact(const TokenRows& x, int64_t first_input, int64_t depth) {
  if (multiplies_in_place()) return from_input(x, first_input);
  thread_local Scratch scratch;
  const int64_t stride = round_up(depth, 32) + 16;
  float* copy = scratch.floats(x.count * stride);
  for (int64_t row = 0; row < x.count; ++row) {
    std::copy_n(x.row(row) + first_input, depth, copy + row * stride);
  }
  return {copy, stride, x.count};
}

// The compute-bound case: every strip of tokens is multiplied by a block of weights while that is in the
// cache.
template <typename Panels, bool kWidens>
void multiply_band(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                   Array upcoming) {
  using Multiplied = std::conditional_t<kWidens, FloatPanels<DType::Fp32>, Panels>;
  const Strips strips(x.count);
  const int64_t step = block_depth(matrix.inputs);
  const int64_t ahead_step = ceil_div(kCacheLine * Panels::kBits / Multiplied::kBits, strips.count());
  for (int64_t input = 0; input < matrix.inputs; input += step) {
    const int64_t depth = std::min(step, matrix.inputs - input);
    const TokenRows near = compact(x, input, depth);
    for (int64_t column = 0; column < sums.columns; column += kPanelColumns) {
      const Block stored{matrix, first + column, input, depth};
      Array next = upcoming.data == nullptr ? stored.weights() : upcoming;
      if (input + step < matrix.inputs) next = matrix.panel(first, input + step);
      if (column + kPanelColumns < sums.columns) next = matrix.panel(stored.output + kPanelColumns, input);
      const PackedMatrix wide = kWidens ? widened<Panels>(stored) : PackedMatrix();
      const Block block = kWidens ? Block{wide, 0, 0, depth, 0, stored.continues} : stored;
      const Matrix panel_sums = sums.block(0, column, sums.rows, kPanelColumns);
      Lookahead lookahead{static_cast<const std::byte*>(next.data), ahead_step};
      for (int64_t strip = 0; strip < strips.count(); ++strip) {
        with_height(strips.height(strip), [&](auto height) HWY_ATTR {
          Multiplied::template multiply<height(), 1>(near, strips.first_row(strip), block, lookahead,
                                                     panel_sums);
        });
      }
    }
  }
}

// The memory-bound case, for one or two tokens. It reads kRuns long runs of panels side by side and leaves
// prefetching to the hardware. A core gets about 1.5 times the bandwidth of a single run that way, and
// software prefetches slow it down.
template <typename Panels, int64_t kRows, int64_t kRuns>
void multiply_runs(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums) {
  const int64_t step = block_depth(matrix.inputs);
  const int64_t run = sums.columns / (kRuns * kPanelColumns) * kPanelColumns;
  for (int64_t column = 0; column < run; column += kPanelColumns) {
    for (int64_t input = 0; input < matrix.inputs; input += step) {
      const Block block{matrix, first + column, input, std::min(step, matrix.inputs - input), run};
      Lookahead none{static_cast<const std::byte*>(block.weights().data), 0};
      Panels::template multiply<kRows, kRuns>(from_input(x, input), 0, block, none,
                                              sums.block(0, column, kRows, sums.columns - column));
    }
  }
  if constexpr (kRuns > 1) {
    const int64_t done = kRuns * run;
    multiply_runs<Panels, kRows, kRuns / 2>(x, matrix, first + done,
                                            sums.block(0, done, kRows, sums.columns - done));
  }
}

template <typename Panels>
void multiply_any(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                  Array upcoming) {
  if (x.count == 1) return multiply_runs<Panels, 1, 4>(x, matrix, first, sums);
  if (x.count == 2) return multiply_runs<Panels, 2, 2>(x, matrix, first, sums);
  const int64_t band = round_up(ceil_div(x.count, ceil_div(x.count, kBandTokens)), kStripRows);
  for (int64_t row = 0; row < x.count; row += band) {
    const int64_t height = std::min(band, x.count - row);
    const auto multiply =
        Panels::widens(height) ? multiply_band<Panels, Panels::kBits != 32> : multiply_band<Panels, false>;
    multiply(x.part(row, height), matrix, first, sums.block(row, 0, height, sums.columns),
             row + band < x.count ? matrix.panel(first) : upcoming);
  }
}

void multiply_panels(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming) {
  if (matrix.is_paired) {
    return multiply_any<FloatPanels<DType::Fp32, kCanDotPairs>>(x, words_of(matrix), first, sums, upcoming);
  }
  with_panels(matrix, [&](auto panels)
                          HWY_ATTR { multiply_any<decltype(panels)>(x, matrix, first, sums, upcoming); });
}

// Stores `rows` as the outputs from `first` on, which must lie within one panel.
void pack_outputs(const Matrix& rows, int64_t first, const PackedMatrix& matrix) {
  if (!matrix.is_paired) return pack_panel(rows, matrix.panel(first) + first % kPanelColumns);
  thread_local Scratch scratch;
  pack_panel(pair_up(rows, scratch).block(0, 0, rows.rows, rows.columns / 2),
             words_of(matrix).panel(first) + first % kPanelColumns);
}

// Writes one token's activations in the form that prepare_tokens describes.
void prepare_token(Array x, const PackedMatrix& matrix, float* rounded) {
  if (matrix.is_paired) return convert(x, {rounded, DType::Bf16}, matrix.inputs);
  if (x.dtype != DType::Fp32) {
    thread_local Scratch scratch;
    const Array wide{scratch.floats(matrix.inputs)};
    convert(x, wide, matrix.inputs);
    x = wide;
  }
  quantized::round_row(static_cast<const float*>(x.data), matrix.inputs, *matrix.quant_config, rounded);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(panel_width);
HWY_EXPORT(pack_outputs);
HWY_EXPORT(prepare_token);
HWY_EXPORT(unpack_row);
HWY_EXPORT(multiply_panels);

namespace {

void check_format(const PackedMatrix& matrix) {
  ensure(matrix.panel_width == panel_width(), "the weights were packed for another instruction set");
}

}  // namespace

PackedMatrix PackedMatrix::part(int64_t first, int64_t count) const {
  ensure(outliers == nullptr && first % panel_width == 0, "only whole, uncompressed panels can be viewed");
  PackedMatrix view = *this;
  view.values = panel(first);
  view.outputs = count;
  return view;
}

int64_t panel_width() { return HWY_DYNAMIC_DISPATCH(panel_width)(); }

void pack_rows(const Matrix& rows, int64_t first, const PackedMatrix& matrix) {
  check_format(matrix);
  ensure(matrix.outliers == nullptr, "compressed weights cannot be changed");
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
        HWY_DYNAMIC_DISPATCH(pack_outputs)(part, first + row, matrix);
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
  const std::optional<QuantConfig>& codes = matrix.quant_config;
  if (!codes && !matrix.is_paired) return {row_of(x, 0), x.row_stride, x.rows};
  constexpr int64_t kTaskValues = 16 << 10;
  const Matrix rounded =
      scratch.matrix(x.rows, codes ? codes->groups(x.columns) * quantized::rounded_group_floats(codes->group)
                                   : x.columns / 2);
  parallel_blocks(x.rows, ceil_div(kTaskValues, x.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      HWY_DYNAMIC_DISPATCH(prepare_token)(x.at(row), matrix, row_of(rounded, row));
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
