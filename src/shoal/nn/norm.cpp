#include "shoal/nn/norm.h"

#include "shoal/backend/ops/functional.h"

namespace shoal::nn {

using layout::Fill;
using layout::Role;

Norm::Norm(ParameterTable& table, const std::string& prefix, const NormSpec& spec, int64_t width)
    : weight_(table.add_vector({prefix + spec.name + ".weight",
                                {width},
                                Role::Vector,
                                spec.zero_centered ? Fill::Zeros : Fill::Ones})),
      bias_(spec.kind == NormSpec::Kind::LayerNorm
                ? &table.add_vector({prefix + spec.name + ".bias", {width}, Role::Vector, Fill::Zeros})
                : nullptr),
      epsilon_(spec.epsilon),
      zero_centered_(spec.zero_centered) {}

std::optional<Norm> Norm::build(ParameterTable& table, const std::string& prefix,
                                const std::optional<NormSpec>& spec, int64_t width) {
  if (!spec) return std::nullopt;
  return Norm(table, prefix, *spec, width);
}

at::Tensor Norm::operator()(const at::Tensor& x, const ForwardContext& context) const {
  return bias_ == nullptr ? ops::rms_norm(x, weight_.get(context), epsilon_, zero_centered_)
                          : ops::layer_norm(x, weight_.get(context), bias_->get(context), epsilon_);
}

// LayerNorm saves its input in fp32. On the CPU, backward recomputes RMSNorm's output instead of saving it.
void Norm::describe(Description& description, double features, bool output_is_needed) const {
  const bool is_layer_norm = bias_ != nullptr;
  description.save((is_layer_norm ? kFp32Bytes : description.value_bytes()) * features);
  if (output_is_needed && (description.on_gpu || is_layer_norm)) {
    description.save(description.value_bytes() * features);
  }
}

}  // namespace shoal::nn
