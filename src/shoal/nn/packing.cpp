#include "shoal/nn/packing.h"

namespace shoal::nn {
namespace {

int64_t height(const layout::TensorSpec& spec) { return spec.shape[spec.shape.size() - 2]; }
int64_t outputs(const layout::TensorSpec& spec) { return spec.transposed ? spec.shape.back() : height(spec); }
int64_t inputs(const layout::TensorSpec& spec) { return spec.transposed ? height(spec) : spec.shape.back(); }

}  // namespace

ops::WeightFormat format_for(const layout::TensorSpec& spec, DType dtype,
                             std::optional<Quantization> quantization) {
  using layout::Use;
  // A router is small, and its errors would change a token's experts.
  if (!quantization || spec.role == layout::Role::Vector || spec.use == Use::Router) return dtype;
  // Their errors go straight into a softmax, and cost most for their size.
  if (spec.role == layout::Role::Embedding || spec.use == Use::QueryKeyValue) {
    return {dtype, {{Quantization::Int8}}};
  }
  // Ranks cut its inputs at multiples of 16. Half groups then give them the very weights that one rank has.
  if (spec.use == Use::Down) return {dtype, {{*quantization, kernels::kUsualGroup / 2}}};
  return {dtype, {{*quantization}}};
}

int64_t packed_bytes(const layout::TensorSpec& spec, DType dtype, std::optional<Quantization> quantization) {
  return spec.elements() / inputs(spec) * format_for(spec, dtype, quantization).row_bytes(inputs(spec));
}

ops::WeightFormat Packing::format(const std::vector<const layout::TensorSpec*>& matrices) const {
  const ops::WeightFormat usual = format_for(*matrices.front(), dtype, quantization);
  const auto is_wider = [&](const layout::TensorSpec* spec) { return dtype_of(*spec) != dtype; };
  return !usual.quant_config && std::ranges::any_of(matrices, is_wider) ? DType::Fp32 : usual;
}

ops::PackedWeight Packing::pack(const std::vector<const layout::TensorSpec*>& matrices) const {
  int64_t total = 0;
  for (const layout::TensorSpec* spec : matrices) total += outputs(*spec);
  ops::PackedWeight packed(total, inputs(*matrices.front()), format(matrices));
  int64_t first = 0;
  for (const layout::TensorSpec* spec : matrices) first = fill(packed, first, *spec);
  return packed;
}

int64_t Packing::fill(ops::PackedWeight& packed, int64_t first, const layout::TensorSpec& spec,
                      int64_t slab) const {
  const layout::Range rows{slab * height(spec), (slab + 1) * height(spec)};
  if (spec.transposed) {
    packed.set_rows(first, read_rows(spec, rows).t());
  } else {
    for (const layout::Range chunk : row_chunks(spec, rows)) {
      packed.set_rows(first + chunk.begin - rows.begin, read_rows(spec, chunk));
    }
  }
  return first + outputs(spec);
}

}  // namespace shoal::nn
