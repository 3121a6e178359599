#include "shoal/nn/lora_factors.h"

#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/functional.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/core/layout/shares.h"

namespace shoal::nn {

at::Tensor LoraFactors::stacked_down(const at::Tensor& values) const {
  return (of_embedding() ? values.t() : values).unflatten(0, {experts, -1});
}

// An expert's columns are interleaved with those of the others.
at::Tensor LoraFactors::stacked_up(const at::Tensor& values, int64_t outputs) const {
  const at::Tensor own = (of_embedding() ? values.t() : values).narrow(0, first_output, outputs);
  return own.unflatten(1, {-1, experts}).permute({2, 0, 1});
}

at::Tensor LoraFactors::norms(const layout::TensorSpec& weight,
                              const std::function<at::Tensor(layout::Range)>& read_rows,
                              const TensorGroup& group) const {
  if (magnitude == nullptr) return {};
  const at::NoGradGuard no_graph;  // DoRA treats the norms as constants.
  const auto matrix = [&](const ops::Parameter* factor) {
    const at::Tensor values = factor->value().detach().to(at::kFloat);
    return of_embedding() ? values.t() : values;
  };
  return StoredUpdate(weight, *this, matrix(down), matrix(up) * scale).norms(weight, read_rows, group);
}

at::Tensor LoraFactors::apply(const std::function<at::Tensor(const at::Tensor&)>& multiply,
                              const at::Tensor& base, const at::Tensor& input, bool has_dropout,
                              const at::Tensor& norms) const {
  const at::Tensor update = ops::linear(ops::linear(input, *down), *up, nullptr, static_cast<float>(scale));
  // The terms are added in PackedLora's order.
  const auto updated = [&](const at::Tensor& product) {
    if (bias == nullptr) return product + update;
    // The other ranks add zeros, so that every rank gives the bias a gradient.
    return (product + update + bias->tracked_fp32() * (adds_bias() ? scale : 0)).to(product.scalar_type());
  };
  if (magnitude == nullptr) return updated(base);
  const at::Tensor gains = magnitude->tracked_fp32() / norms;
  if (!has_dropout) return (gains * updated(base)).to(base.scalar_type());
  // Dropout applies to all that DoRA changes, and the base layer's own product stays whole.
  const at::Tensor product = multiply(input);
  return (gains * updated(product) - product + base).to(base.scalar_type());
}

at::Tensor LoraFactors::apply_to_rows(const at::Tensor& base, const at::Tensor& ids, int64_t padding_id,
                                      const at::Tensor& norms) const {
  const at::Tensor low_rank = at::embedding(up->tracked_fp32().t(), ids, padding_id);
  at::Tensor rows = base.add(at::linear(low_rank, down->tracked_fp32()), scale);
  if (magnitude != nullptr) rows = rows * (magnitude->tracked_fp32() / norms);
  return rows.to(base.scalar_type());
}

at::Tensor expert_updates(const ops::ExpertGroups& groups, const at::Tensor& x,
                          std::span<const LoraFactors* const> factors, int64_t outputs) {
  const at::Tensor wide = x.to(at::kFloat);
  ops::Tensors downs, ups;
  for (const LoraFactors* pair : factors) {
    if (pair == nullptr) {  // Factors of rank 0 add nothing.
      downs.push_back(wide.new_empty({0, x.size(1)}));
      ups.push_back(wide.new_empty({outputs, 0}));
    } else if (pair->first_expert == 0) {
      const at::Tensor up = pair->stacked_up(pair->up->tracked_fp32(), outputs).contiguous() * pair->scale;
      std::ranges::move(pair->stacked_down(pair->down->tracked_fp32()).unbind(), std::back_inserter(downs));
      std::ranges::move(up.unbind(), std::back_inserter(ups));
    }
  }
  ops::Tensors rows = groups.split(wide);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = ops::linear(ops::linear(rows[i], downs[i]), ups[i]);
  return at::cat(rows);
}

at::Tensor TokenRows::replace_rows(const at::Tensor& base, const at::Tensor& tokens,
                                   int64_t padding_id) const {
  const auto [is_replaced, places] = (tokens.unsqueeze(1) == accelerator::upload(ids)).max(1);
  const auto padding = std::ranges::find(ids, padding_id);
  const at::Tensor own =
      at::embedding(rows->tracked_fp32(), places, padding == ids.end() ? -1 : padding - ids.begin());
  return at::where(is_replaced.unsqueeze(1), own.to(base.scalar_type()), base);
}

at::Tensor TokenRows::replace_logits(const at::Tensor& logits, const at::Tensor& x, int64_t first_id) const {
  std::vector<int64_t> places, columns;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] < first_id || ids[i] >= first_id + logits.size(1)) continue;
    places.push_back(i);
    columns.push_back(ids[i] - first_id);
  }
  const at::Tensor own = rows->tracked_fp32().index_select(0, accelerator::upload(places));
  return logits.index_copy(1, accelerator::upload(columns), at::linear(x, own));
}

StoredUpdate::StoredUpdate(const layout::TensorSpec& weight, const LoraFactors& factors,
                           const at::Tensor& down, const at::Tensor& up)
    : left(weight.transposed ? down.t() : up),
      right(weight.transposed ? up.t() : down),
      scales_columns(weight.transposed || factors.of_embedding()) {}

void StoredUpdate::add_to(const at::Tensor& values, int64_t first_row) const {
  ops::matmul_into(values, left.narrow(0, first_row, values.size(0)), right, {.accumulate = true});
}

at::Tensor StoredUpdate::norms(const layout::TensorSpec& weight,
                               const std::function<at::Tensor(layout::Range)>& read_rows,
                               const TensorGroup& group) const {
  const int64_t height = weight.shape[0], width = weight.shape[1];
  const int summed_axis = scales_columns ? 0 : 1;
  // A GPU takes larger chunks, or launching their kernels would take longer than running them.
  const int64_t step = std::max<int64_t>(1, layout::kChunkElements * (left.is_cpu() ? 1 : 64) / width);
  const at::Tensor squares = left.new_zeros({scales_columns ? width : height}, at::kDouble);
  for (int64_t first = 0; first < height; first += step) {
    const layout::Range rows{first, std::min(height, first + step)};
    const at::Tensor values = read_rows(rows).to(left.options(), /*non_blocking=*/false, /*copy=*/true);
    add_to(values, first);
    (scales_columns ? squares : squares.slice(0, rows.begin, rows.end))
        .add_(values.square_().sum(summed_axis, /*keepdim=*/false, at::kDouble));
  }
  at::Tensor sums = squares.to(at::kFloat);
  if (weight.split.cuts() && weight.split.axis == summed_axis) {
    sums = group.sum(sums.to(accelerator::device()), weight.name).to(left.device());
  }
  return sums.sqrt();
}

}  // namespace shoal::nn
