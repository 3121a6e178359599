#include "shoal/nn/norm.h"

#include "shoal/backend/ops/functional.h"

namespace shoal::nn {

using layout::Fill;
using layout::Role;

Norm::Norm(ParameterTable& table, const std::string& prefix, const NormSpec& spec, int64_t width)
    : group_(table.group()), spec_(spec), width_(width) {
  if (!spec.has_weight) return;
  const std::string module = prefix + spec.name;
  ops::Parameter& weight = table.add({.name = module + ".weight",
                                      .shape = {width},
                                      .role = Role::Vector,
                                      .fill = spec.zero_centered ? Fill::Zeros : Fill::Ones,
                                      .keeps_fp32 = spec.keeps_fp32});
  weight_ = &table.add_vector({&weight}, spec.zero_centered ? 1 : 0);
  if (is_layer_norm() && spec.has_bias)
    bias_ = &table.add_vector({module + ".bias", {width}, Role::Vector, Fill::Zeros});
}

std::optional<Norm> Norm::build(ParameterTable& table, const std::string& prefix,
                                const std::optional<NormSpec>& spec, int64_t width) {
  if (!spec) return std::nullopt;
  return Norm(table, prefix, *spec, width);
}

at::Tensor Norm::operator()(const at::Tensor& x, const ForwardContext& context) const {
  if (weight_ == nullptr) return ops::rms_norm(x, width_, spec_.epsilon);
  if (!is_layer_norm()) {
    // The copy for generation already includes a zero-centered weight's 1.
    return ops::rms_norm(x, weight_->get(context), spec_.epsilon,
                         spec_.zero_centered && !context.is_generation());
  }
  return ops::layer_norm(x, weight_->get(context), bias_ == nullptr ? nullptr : &bias_->get(context),
                         spec_.epsilon);
}

at::Tensor Norm::across_ranks(const at::Tensor& x, layout::Range own, bool counts,
                              const ForwardContext& context) const {
  if (own.size() == width_) return (*this)(x, context);
  ensure(!is_layer_norm() && weight_ != nullptr && !spec_.zero_centered, "only a plain RMSNorm can be split");
  ops::Parameter& weight = weight_->get(context);
  const at::Tensor wide = x.to(at::kFloat);
  // A rank that does not count still stays in the graph, so that it joins the all-reduce in backward.
  const at::Tensor squares = group_.sum(wide.square().sum(1, true) * (counts ? 1 : 0), weight.spec().name);
  const at::Tensor normed = wide * at::rsqrt(squares / width_ + spec_.epsilon);
  return (normed * weight.tracked_fp32().narrow(0, own.begin, own.size())).to(x.scalar_type());
}

// LayerNorm saves its input in fp32. On the CPU, backward recomputes RMSNorm's output instead of saving it.
void Norm::describe(Description& description, double features, bool output_is_needed) const {
  description.save((is_layer_norm() ? kFp32Bytes : description.value_bytes()) * features);
  if (output_is_needed && (description.on_gpu || is_layer_norm())) {
    description.save(description.value_bytes() * features);
  }
}

}  // namespace shoal::nn
