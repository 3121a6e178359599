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
  layout::Range rows, along;
};

// Divides a flat range into a partial first row, chunks of full rows, and a partial last row.
std::vector<Block> blocks_of(layout::Range range, int64_t width) {
  std::vector<Block> blocks;
  for (int64_t at = range.begin; at < range.end;) {
    const int64_t row = at / width, first = at % width;
    const int64_t length = std::min(width - first, range.end - at);
    const int64_t rows =
        length < width ? 1 : std::max<int64_t>(1, std::min(range.end - at, layout::kChunkElements) / width);
    blocks.push_back({{row, row + rows}, {first, first + length}});
    at += rows * length;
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
    for (const auto& [rows, along] : blocks_of({first + run.begin, first + run.end}, width)) {
      const at::Tensor sizes =
          values.narrow(0, rows.begin * width + along.begin - first, rows.size() * along.size())
              .view({rows.size(), along.size()})
              .abs();
      if (spec.transposed) {
        const at::Tensor columns = at::arange(rows.begin, rows.end, fp64.dtype(at::kLong)) % own_columns;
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
  std::vector<int64_t> in_every_row(spec.transposed ? width : std::ssize(columns));
  std::iota(in_every_row.begin(), in_every_row.end(), 0);
  if (!spec.transposed) std::erase_if(in_every_row, [&](int64_t along) { return !chosen[columns[along]]; });
  std::vector<int64_t> indices;
  for (int64_t row = range.empty() ? 0 : range.begin / width; row * width < range.end && !range.empty();
       ++row) {
    if (spec.transposed && !chosen[columns[row % std::ssize(columns)]]) continue;
    for (const int64_t along : in_every_row) {
      const int64_t index = row * width + along - range.begin;
      if (index >= 0 && index < range.size()) indices.push_back(index);
    }
  }
  return at::tensor(indices, at::kLong);
}

void SelectiveOptimizer::choose(const std::vector<bool>& columns) {
  indices_ = accelerator::upload(indices_of_columns(shard_->spec(), shard_->range(), columns));
}

void SelectiveOptimizer::pack() {
  if (values_.master.defined()) return;
  const at::Tensor indices = indices_.cpu();
  const auto fetch = [&](ModelState state) {
    return accelerator::upload(shard_->buffer(state).memory().index_select(0, indices));
  };
  values_ = {fetch(kMaster), std::vector<at::Tensor>(shard_->rule_states())};
  for (size_t i = 0; i < values_.state.size(); ++i) keep_moment(i, fetch(optimizer_state(i)));
}

void SelectiveOptimizer::unpack() {
  if (!values_.master.defined()) return;
  const at::Tensor indices = indices_.cpu();
  shard_->buffer(kMaster).memory().index_copy_(0, indices, values_.master.cpu());
  for (size_t i = 0; i < values_.state.size(); ++i) {
    shard_->buffer(optimizer_state(i)).memory().index_copy_(0, indices, moment(i).cpu());
  }
  values_ = {};
}

// Offloaded moments are only ever copied on the device's stream, so the host need not synchronize.
at::Tensor SelectiveOptimizer::moment(size_t index) const {
  return values_.state[index].to(accelerator::device(), at::kFloat, /*non_blocking=*/true);
}

void SelectiveOptimizer::keep_moment(size_t index, const at::Tensor& values) {
  at::Tensor& kept = values_.state[index];
  if (!offload_moments_ || values.is_cpu()) {
    kept = values;
    return;
  }
  if (!kept.defined()) kept = at::empty(values.sizes(), at::dtype(at::kFloat).pinned_memory(true));
  kept.copy_(values, /*non_blocking=*/true);
}

void SelectiveOptimizer::rescale(std::span<const double> factors) {
  pack();
  for (size_t i = 0; i < values_.state.size(); ++i) keep_moment(i, moment(i).mul_(factors[i]));
}

void SelectiveOptimizer::update(const optim::Rule& rule, const at::Tensor& gradient, float gradient_scale) {
  pack();
  if (indices_.numel() == 0) return;
  optim::Values values{.master = values_.master};
  for (size_t i = 0; i < values_.state.size(); ++i) values.state.push_back(moment(i));
  optim::apply_formula(rule.formula, gradient_scale, {gradient, values, values});
  for (size_t i = 0; i < values.state.size(); ++i) keep_moment(i, values.state[i]);
  copy_to_weight();
}

void SelectiveOptimizer::copy_to_weight() {
  const at::Tensor& weight = shard_->buffer(kWeight).memory();
  weight.index_copy_(0, indices_.to(weight.device()), values_.master.to(weight.options()));
}

}  // namespace shoal::zero
