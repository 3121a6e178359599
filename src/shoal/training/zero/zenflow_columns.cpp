#include "shoal/training/zero/zenflow_columns.h"

#include <numeric>

#include "shoal/backend/accelerator/device.h"

namespace shoal::zero {
namespace {

int column_axis(const layout::TensorSpec& spec) {
  return static_cast<int>(spec.shape.size()) - (spec.transposed ? 2 : 1);
}

// Maps each column of this rank's share to its number in the unsplit tensor.
std::vector<int64_t> whole_columns(const layout::TensorSpec& spec) {
  const bool cut = spec.split.cuts() && spec.split.axis == column_axis(spec);
  std::vector<int64_t> columns;
  for (const layout::Range range : cut ? spec.split.own() : layout::Share{{0, count_columns(spec)}}) {
    for (int64_t column = range.begin; column < range.end; ++column) columns.push_back(column);
  }
  return columns;
}

// A contiguous block of the share, which is viewed as a matrix with the share's last dimension as its width.
struct Block {
  layout::Range lines, along;
};

// Divides a flat range into a partial first row, chunks of full rows, and a partial last row.
std::vector<Block> blocks_of(layout::Range range, int64_t width) {
  std::vector<Block> blocks;
  for (int64_t at = range.begin; at < range.end;) {
    const int64_t line = at / width, first = at % width;
    const int64_t length = std::min(width - first, range.end - at);
    const int64_t lines =
        length < width ? 1 : std::max<int64_t>(1, std::min(range.end - at, layout::kChunkElements) / width);
    blocks.push_back({{line, line + lines}, {first, first + length}});
    at += lines * length;
  }
  return blocks;
}

}  // namespace

int64_t count_columns(const layout::TensorSpec& spec) { return spec.whole_shape()[column_axis(spec)]; }

at::Tensor column_sums(const layout::TensorSpec& spec, const at::Tensor& values, int64_t first,
                       std::span<const layout::Range> runs) {
  const at::TensorOptions fp64 = values.options().dtype(at::kDouble);
  const int64_t width = spec.shape.back(), own_columns = spec.shape[column_axis(spec)];
  const at::Tensor sums = at::zeros({own_columns}, fp64);
  for (const layout::Range run : runs) {
    for (const auto& [lines, along] : blocks_of({first + run.begin, first + run.end}, width)) {
      const at::Tensor sizes =
          values.narrow(0, lines.begin * width + along.begin - first, lines.size() * along.size())
              .view({lines.size(), along.size()})
              .abs();
      if (spec.transposed) {
        const at::Tensor columns = at::arange(lines.begin, lines.end, fp64.dtype(at::kLong)) % own_columns;
        sums.index_add_(0, columns, sizes.sum(1).to(at::kDouble));
      } else {
        sums.narrow(0, along.begin, along.size()).add_(sizes.sum(0));
      }
    }
  }
  return at::zeros({count_columns(spec)}, fp64)
      .index_copy_(0, accelerator::upload(whole_columns(spec)), sums);
}

at::Tensor indices_of_columns(const layout::TensorSpec& spec, layout::Range range,
                              const std::vector<bool>& chosen) {
  const std::vector<int64_t> columns = whole_columns(spec);
  const int64_t width = spec.shape.back();
  std::vector<int64_t> in_every_line(spec.transposed ? width : std::ssize(columns));
  std::iota(in_every_line.begin(), in_every_line.end(), 0);
  if (!spec.transposed) std::erase_if(in_every_line, [&](int64_t along) { return !chosen[columns[along]]; });
  std::vector<int64_t> places;
  for (int64_t line = range.empty() ? 0 : range.begin / width; line * width < range.end && !range.empty();
       ++line) {
    if (spec.transposed && !chosen[columns[line % std::ssize(columns)]]) continue;
    for (const int64_t along : in_every_line) {
      const int64_t place = line * width + along - range.begin;
      if (place >= 0 && place < range.size()) places.push_back(place);
    }
  }
  return at::tensor(places, at::kLong);
}

}  // namespace shoal::zero
