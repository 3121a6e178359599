#include "shoal/backend/kernels/cpu/lora.h"

#include <algorithm>

#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/lora.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// At most kStripRows rows that share an adapter, and so one reading of its factors.
using Strip = std::span<const AdaptedRow>;

// Writes whole vectors of sums, of which the columns from `width` on mean nothing.
template <int64_t kRows, int64_t kVectors>
HWY_NOINLINE void multiply_tile(const float* const* rows, const float* panel, int64_t width, int64_t depth,
                                const Matrix& sums) {
  constexpr int64_t kFloatsAhead = 1024;  // An adapter's factors are one stream, which few tokens reuse.
  const int64_t step = block_depth(HWY_MAX(depth, 1));
  for (int64_t first = 0; first == 0 || first < depth; first += step) {
    MicroTile<kRows, kVectors> tile;
    for (int64_t k = first, end = HWY_MIN(depth, first + step); k < end; ++k, panel += width) {
      for (int64_t column = 0; column < kVectors * kLanes; column += kCacheLine / sizeof(float)) {
        __builtin_prefetch(panel + kFloatsAhead + column, 0, 2);
      }
      tile.add([&](int64_t row) { return rows[row][k]; },
               [&](int64_t column) HWY_ATTR { return hn::LoadU(Wide(), panel + column); });
    }
    float* const corner = row_of(sums, 0);
    tile.for_each([&](int64_t row, int64_t column, Vector sum) HWY_ATTR {
      float* to = corner + row * sums.row_stride + column;
      hn::StoreU(first > 0 ? hn::Add(hn::LoadU(Wide(), to), sum) : sum, Wide(), to);
    });
  }
}

// Multiplies one row for each row of `sums` by the panel that starts at this output.
void multiply_panel(const float* const* rows, const LoraFactor& factor, int64_t output, const Matrix& sums) {
  const int64_t width = std::min(kPanelColumns, factor.outputs - output);
  with_height(sums.rows, [&](auto height) HWY_ATTR {
    with_height<kPanelVectors>(ceil_div(width, kLanes), [&](auto vectors) HWY_ATTR {
      multiply_tile<decltype(height)::value, decltype(vectors)::value>(
          rows, factor.values + output * factor.inputs, width, factor.inputs, sums);
    });
  });
}

void add_panel(const Lora::Layer& layer, int64_t output, const float* update, float* row) {
  float* to = row + layer.first_output + output;
  const float* gains = layer.gains;
  const float* bias = layer.bias;
  for_each_vector(std::min(kPanelColumns, layer.up.outputs - output), [&](auto d, int64_t i) HWY_ATTR {
    auto value = hn::Add(hn::LoadU(d, to + i), hn::LoadU(d, update + i));
    if (gains != nullptr) value = hn::Mul(value, hn::LoadU(d, gains + output + i));
    if (bias != nullptr) value = hn::Add(value, hn::LoadU(d, bias + output + i));
    hn::StoreU(value, d, to + i);
  });
}

// Updates one of `slices` equal shares of each layer's outputs. Every slice computes the first product for
// itself, which takes no longer than waiting for another thread to do so.
void update_strip(const Matrix& x, Strip strip, int64_t slice, int64_t slices, const Matrix& out) {
  thread_local Scratch scratch;
  const Lora& lora = *strip.front().lora;
  const int64_t height = std::ssize(strip);
  const Matrix low_rank = scratch.matrix(height, round_up(lora.down.outputs, kPanelColumns));
  const float* rows[kStripRows] = {};
  for (int64_t i = 0; i < height; ++i) rows[i] = row_of(x, strip[i].row);
  for (int64_t rank = 0; rank < lora.down.outputs; rank += kPanelColumns) {
    multiply_panel(rows, lora.down, rank, low_rank.block(0, rank, height, kPanelColumns));
  }
  HWY_ALIGN float updates[kStripRows * kPanelColumns];
  for (const Lora::Layer& layer : lora.layers) {
    for (int64_t i = 0; i < height; ++i) rows[i] = row_of(low_rank, i) + layer.first_rank;
    const int64_t panels = ceil_div(layer.up.outputs, kPanelColumns);
    for (int64_t panel = slice * panels / slices; panel < (slice + 1) * panels / slices; ++panel) {
      // Another thread may have computed the base's product, so those values are fetched meanwhile.
      for (const AdaptedRow& one : strip)
        prefetch_values(out.at(one.row, layer.first_output + panel * kPanelColumns), kPanelColumns);
      multiply_panel(rows, layer.up, panel * kPanelColumns, {{updates}, height, kPanelColumns});
      for (int64_t i = 0; i < height; ++i) {
        add_panel(layer, panel * kPanelColumns, updates + i * kPanelColumns, row_of(out, strip[i].row));
      }
    }
  }
}

// The rows of each adapter must be adjacent in the list.
void add_grouped(const Matrix& x, std::span<const AdaptedRow> rows, const Matrix& out) {
  constexpr int64_t kSliceOutputs = 512;  // A narrower slice would mostly repeat the first product.
  std::vector<Strip> strips;
  for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
    while (end != rows.end() && end->lora == first->lora) ++end;
    const Strips cuts(end - first);
    for (int64_t i = 0; i < cuts.count(); ++i) strips.emplace_back(first + cuts.first_row(i), cuts.height(i));
  }
  const int64_t slices =
      std::min(ceil_div(thread_count(), std::ssize(strips)), ceil_div(out.columns, kSliceOutputs));
  parallel_for(std::ssize(strips) * slices,
               [&](int64_t task) { update_strip(x, strips[task / slices], task % slices, slices, out); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(add_grouped);

void add_lora(const Matrix& x, std::vector<AdaptedRow> rows, const Matrix& out) {
  if (rows.empty() || out.columns == 0) return;
  std::ranges::sort(rows, {}, [](const AdaptedRow& one) { return std::pair(one.lora, one.row); });
  HWY_DYNAMIC_DISPATCH(add_grouped)(x, rows, out);
}

}  // namespace shoal::kernels
#endif
