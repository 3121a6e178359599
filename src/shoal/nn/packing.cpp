#include "shoal/nn/packing.h"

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
  const auto [dtype, quantization] = format;
  // A router is small, and quantization errors in it would send tokens to other experts.
  if (!quantization || spec.role == layout::Role::Vector || spec.use == Use::Router) return dtype;
  // Errors in these go straight into a softmax, so they cost the most accuracy for the bytes saved.
  if (spec.role == layout::Role::Embedding || spec.use == Use::QueryKeyValue) {
    return {dtype, {{Quantization::Int8}}};
  }
  // Tensor parallelism splits a down projection's inputs at multiples of 16. With groups of 16, no group is
  // split, so the codes are the same for any number of ranks.
  if (spec.use == Use::Down) return {dtype, {{*quantization, kernels::kUsualGroup / 2}}};
  return {dtype, {{*quantization}}};
}

int64_t packed_bytes(const layout::TensorSpec& spec, const PackedFormat& format) {
  return spec.elements() / input_width(spec) * format_for(spec, format).row_bytes(input_width(spec));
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
