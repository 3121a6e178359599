#include "shoal/backend/ops/packed_lora.h"

#include "shoal/backend/kernels/cpu/packed_matrix.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

// Concatenates one vector of every layer, filling in `neutral` for layers that lack it.
at::Tensor join_vectors(std::span<const PackedLora::Part> parts, at::Tensor LoraUpdate::* vector,
                        float neutral) {
  std::vector<at::Tensor> vectors;
  bool any = false;
  for (const auto& [width, update] : parts) {
    const bool has_own = update && ((*update).*vector).defined();
    vectors.push_back(has_own ? (*update).*vector : at::full({width}, neutral, at::kFloat));
    any |= has_own;
  }
  return any ? at::cat(vectors).to(accelerator::device()) : at::Tensor();
}

// Stores a matrix from `next` on, and moves that past it.
kernels::LoraFactor pack_factor(const at::Tensor& matrix, float*& next) {
  const kernels::LoraFactor factor{next, matrix.size(0), matrix.size(1)};
  const at::Tensor rows = matrix.contiguous();
  const float* values = rows.const_data_ptr<float>();
  const int64_t width = kernels::panel_width();
  for (int64_t first = 0; first < factor.outputs; first += width) {
    const int64_t end = std::min(factor.outputs, first + width);
    for (int64_t input = 0; input < factor.inputs; ++input) {
      for (int64_t output = first; output < end; ++output) *next++ = values[output * factor.inputs + input];
    }
  }
  return factor;
}

}  // namespace

PackedLora::PackedLora(std::span<const Part> parts)
    : gains_(join_vectors(parts, &LoraUpdate::gains, 1)), bias_(join_vectors(parts, &LoraUpdate::bias, 0)) {
  std::vector<at::Tensor> downs, ups;
  for (const auto& [width, update] : parts) {
    if (update) downs.push_back(update->down);
    ups.push_back(update ? update->up : at::empty({width, 0}, at::kFloat));
  }
  if (accelerator::has_cpu_kernels(at::empty({0}, accelerator::options(DType::Fp32)))) {
    pack_panels(parts, at::cat(downs));
  } else {
    down_ = at::cat(downs).to(accelerator::device());
    up_ = at::block_diag(ups).to(accelerator::device());
  }
}

void PackedLora::pack_panels(std::span<const Part> parts, const at::Tensor& down) {
  int64_t elements = down.numel() + kernels::panel_width();
  for (const auto& [width, update] : parts) elements += update ? update->up.numel() : 0;
  panels_ = at::zeros({elements}, at::kFloat);
  float* next = panels_.data_ptr<float>();
  packed_.down = pack_factor(down, next);
  int64_t output = 0, rank = 0;
  const auto own_part = [&](const at::Tensor& vector) {
    return vector.defined() ? vector.const_data_ptr<float>() + output : nullptr;
  };
  for (const auto& [width, update] : parts) {
    if (update) {
      packed_.layers.push_back(
          {output, rank, pack_factor(update->up, next), own_part(gains_), own_part(bias_)});
      rank += update->down.size(0);
    }
    output += width;
  }
}

void PackedLora::apply_plain(const at::Tensor& x, const at::Tensor& output) const {
  output.add_(ops::matmul(ops::matmul(x, down_.t()), up_.t()));
  if (gains_.defined()) output.mul_(gains_);
  if (bias_.defined()) output.add_(bias_);
}

void PackedLora::apply(std::span<const Run> runs, const at::Tensor& x, const at::Tensor& output) {
  if (runs.empty()) return;
  const at::Tensor inputs = with_contiguous_rows(x);
  std::vector<kernels::AdaptedRow> adapted;
  for (const auto& [lora, rows] : runs) {
    if (!lora->panels_.defined()) {
      lora->apply_plain(inputs.slice(0, rows.begin, rows.end), output.slice(0, rows.begin, rows.end));
      continue;
    }
    ensure(x.size(1) == lora->packed_.down.inputs && x.scalar_type() == at::kFloat, "an adapter with ",
           lora->packed_.down.inputs, " inputs cannot take ", x.scalar_type(), " ", x.sizes());
    for (int64_t row = rows.begin; row < rows.end; ++row) adapted.push_back({&lora->packed_, row});
  }
  if (!adapted.empty()) kernels::add_lora(matrix_of(inputs), std::move(adapted), matrix_of(output));
}

}  // namespace shoal::ops
