#include "shoal/nn/linear.h"

#include <algorithm>
#include <numeric>

#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/linear.h"

namespace shoal::nn {

using layout::Fill;
using layout::Role;
using layout::Style;

Linear::Linear(ParameterTable& table, const std::vector<Part>& parts, const Form& form)
    : table_(table), inputs_{0, form.inputs} {
  for (const auto& [module, outputs, heads] : parts) {
    std::vector<int64_t> shape = {outputs, form.inputs};
    if (form.transposed) std::swap(shape[0], shape[1]);
    Weights part{&table.add({.name = module + ".weight",
                             .shape = shape,
                             .heads = heads,
                             .transposed = form.transposed,
                             .use = form.use})};
    if (form.bias) part.bias = &table.add({module + ".bias", {outputs}, Role::Vector, Fill::Zeros});
    if (form.adaptable) part.lora = table.add_lora(module, form.inputs, outputs);
    require(parts.size() == 1 || !part.is_summed(), "the tensor-parallel plan cuts the inputs of ", module,
            ", which it shares with other layers; cut its outputs instead");
    if (part.split().style == Style::Row) inputs_ = part.split().own().front();
    widths_.push_back(part.weight->spec().shape[form.transposed ? 1 : 0]);
    parts_.push_back(part);
  }
}

void Linear::pack(const Packing& packing) {
  std::vector<const layout::TensorSpec*> matrices;
  ops::Tensors biases;
  std::vector<PackedLora::Part> updates;
  for (const Weights& part : parts_) {
    matrices.push_back(&part.weight->spec());
    updates.emplace_back(widths_[updates.size()], packing.read_update(part.weight->spec()));
    if (part.early_bias() != nullptr) biases.push_back(part.bias->value().detach());
  }
  packed_.emplace(packing.pack(matrices));
  if (!biases.empty()) packed_bias_ = at::cat(biases);
  if (std::ranges::any_of(parts_, [](const Weights& part) { return part.lora.has_value(); }))
    packed_lora_.emplace(updates);
}

ops::Tensors Linear::operator()(const at::Tensor& x, const ForwardContext& context) const {
  at::Tensor input = x;
  if (const layout::Split& split = parts_.front().split(); split.style == Style::SlicingRow) {
    input = x.narrow(1, split.own().front().begin, split.own().front().size());
  }
  ops::Tensors outputs;
  if (packed_) {
    const at::Tensor fused = multiply_packed(input);
    outputs = parts_.size() == 1 ? ops::Tensors{fused} : fused.split_with_sizes(widths_, 1);
  } else {
    for (const Weights& part : parts_) outputs.push_back(multiply(part, input, context));
  }
  for (size_t i = 0; i < parts_.size(); ++i) outputs[i] = make_whole(parts_[i], outputs[i]);
  return outputs;
}

at::Tensor Linear::gated(const at::Tensor& x, const ForwardContext& context) const {
  const bool is_local = std::ranges::all_of(parts_, [](const Weights& part) {
    return part.split().style == Style::Whole || part.split().style == Style::Column;
  });
  if (packed_ && is_local && !packed_bias_.defined() && !packed_lora_)
    return ops::gated_linear(x, *packed_, ops::Activation::Silu);
  return gate((*this)(x, context));
}

at::Tensor Linear::multiply(const Weights& part, const at::Tensor& x, const ForwardContext& context) const {
  at::Tensor output = ops::linear(x, *part.weight, part.early_bias());
  if (!part.lora) return output;
  const auto& [down, up, scale] = *part.lora;
  const at::Tensor input = Noise{part.weight->spec().name, table_.lora()->dropout}.dropout(
      x, context, down->spec().whole_shape()[1], part.is_summed() ? part.split().own().front().begin : 0);
  return output.add(ops::linear(ops::linear(input, *down), *up), scale);
}

at::Tensor Linear::multiply_packed(const at::Tensor& x) const {
  if (!packed_lora_) return ops::linear(x, *packed_, packed_bias_);
  // The bias comes last, since DoRA's gains do not scale it.
  const at::Tensor output = (*packed_lora_)(x, ops::linear(x, *packed_));
  return packed_bias_.defined() ? output.add_(packed_bias_) : output;
}

at::Tensor Linear::make_whole(const Weights& part, const at::Tensor& output) const {
  const std::string& name = part.weight->spec().name;
  if (part.split().style == Style::GatheredColumn) return table_.group().gather(output, part.split(), name);
  if (!part.is_summed()) return output;
  const at::Tensor sum = table_.group().sum(output, name);
  return part.bias == nullptr ? sum : (sum + part.bias->tracked_fp32()).to(sum.scalar_type());
}

std::vector<Linear::Part> parts_named(const std::string& module, const Siblings& names,
                                      const std::vector<int64_t>& widths) {
  if (names.size() == 1) {
    return {{module + names[0], std::accumulate(widths.begin(), widths.end(), int64_t{0})}};
  }
  std::vector<Linear::Part> parts;
  parts.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) parts.push_back({module + names[i], widths[i]});
  return parts;
}

at::Tensor gate(const ops::Tensors& gate_up) {
  const ops::Tensors pair = gate_up.size() == 1 ? gate_up[0].chunk(2, 1) : gate_up;
  return ops::gated_activation(pair[0], pair[1], ops::Activation::Silu);
}

}  // namespace shoal::nn
