#include "shoal/nn/packing.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/parallel.h"

namespace shoal::nn {

std::vector<layout::Range> row_chunks(const layout::TensorSpec& spec, layout::Range rows) {
  const int64_t step = std::max<int64_t>(1, layout::kChunkElements / spec.shape.back());
  std::vector<layout::Range> chunks;
  for (int64_t row = rows.begin; row < rows.end; row += step) {
    chunks.push_back({row, std::min(rows.end, row + step)});
  }
  return chunks;
}

ops::WeightFormat format_for(const layout::TensorSpec& spec, const PackedFormat& format) {
  using layout::Use;
  const auto [dtype, quantization, rounds_inputs] = format;
  if (spec.role == layout::Role::Convolution) return dtype;
  if (!quantization) return {dtype, std::nullopt, rounds_inputs};
  // It has one row for each head, and its errors would compound over every later token.
  if (spec.use == Use::Decay) return dtype;
  // A router is small, and quantization errors in it would send tokens to other experts.
  if (spec.role == layout::Role::Vector || spec.use == Use::Router) return dtype;
  // Errors in these go straight into a softmax, so they cost the most accuracy for the bytes saved.
  if (spec.role == layout::Role::Embedding || spec.use == Use::QueryKeyValue) {
    return {dtype, {{Quantization::Int8}}};
  }
  // Tensor parallelism splits a down projection's inputs at multiples of 16. With groups of 16, no group is
  // split, so the ranks need no padding.
  if (spec.use == Use::Down) return {dtype, {{*quantization, kernels::kUsualGroup / 2}}};
  return {dtype, {{*quantization}}};
}

int64_t packed_bytes(const layout::TensorSpec& spec, const PackedFormat& format) {
  if (spec.elements() == 0) return 0;
  const ops::WeightFormat own = format_for(spec, format);
  return spec.elements() / input_width(spec) * own.row_bytes(input_width(in_whole_groups(spec, own)));
}

layout::TensorSpec in_whole_groups(const layout::TensorSpec& spec, const ops::WeightFormat& format) {
  const layout::Split& split = spec.split;
  const bool cuts_inputs = split.cuts() && split.axis == std::ssize(spec.shape) - (spec.transposed ? 2 : 1);
  if (!format.quant_config || !cuts_inputs || spec.elements() == 0 || split.own().size() != 1) return spec;
  const int64_t group = format.quant_config->group;
  layout::TensorSpec wider = spec;
  layout::Range& inputs = wider.split.shares[split.rank].front();
  inputs = {inputs.begin / group * group, std::min(round_up(inputs.end, group), split.extent)};
  wider.shape[split.axis] = inputs.size();
  return wider;
}

at::Tensor read_rounded_rows(const layout::TensorSpec& spec, layout::Range rows,
                             const ops::WeightFormat& format, const RowReader& read_rows) {
  const auto rounded = [&](const at::Tensor& matrix) {
    ops::PackedWeight packed(matrix.size(0), matrix.size(1), {DType::Fp32, format.quant_config});
    packed.set_rows(0, matrix);
    return packed.rows(at::arange(matrix.size(0), accelerator::options(DType::Fp32).dtype(at::kLong))).cpu();
  };
  if (!spec.transposed) return rounded(read_rows(spec, rows));
  // The stored rows are inputs, so whole groups of them are read, from one matrix of a stack at a time.
  const int64_t height = input_width(spec), group = format.quant_config->group;
  std::vector<at::Tensor> parts;
  for (int64_t top = rows.begin / height * height; top < rows.end; top += height) {
    const layout::Range wanted = rows.overlap({top, top + height});
    const layout::Range groups{top + (wanted.begin - top) / group * group,
                               top + std::min(round_up(wanted.end - top, group), height)};
    parts.push_back(
        rounded(read_rows(spec, groups).t()).t().narrow(0, wanted.begin - groups.begin, wanted.size()));
  }
  return at::cat(parts).contiguous();
}

void Packing::fill(ops::PackedWeight& packed, int64_t first, const layout::TensorSpec& spec,
                   int64_t index) const {
  const int64_t height = spec.shape.end()[-2];
  const layout::Range rows{index * height, (index + 1) * height};
  if (spec.transposed) return packed.set_rows(first, read_rows(spec, rows).t());
  for (const layout::Range chunk : row_chunks(spec, rows)) {
    packed.set_rows(first + chunk.begin - rows.begin, read_rows(spec, chunk));
  }
}

}  // namespace shoal::nn
