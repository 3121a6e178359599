#include "shoal/nn/linear.h"

#include <numeric>

#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/functional.h"

namespace shoal::nn {

using layout::Fill;
using layout::Role;
using layout::Style;

Linear::Linear(ParameterTable& table, const std::vector<Part>& parts, const Options& options)
    : table_(table), inputs_{0, options.inputs} {
  std::vector<Weight::Part> matrices;
  std::vector<ops::Parameter*> biases;
  for (const auto& [module, outputs, heads] : parts) {
    std::vector<int64_t> shape = {outputs, options.inputs};
    if (options.transposed) std::swap(shape[0], shape[1]);
    matrices.push_back({&table.add({.name = module + ".weight",
                                    .shape = shape,
                                    .heads = heads,
                                    .transposed = options.transposed,
                                    .use = options.use,
                                    .keeps_fp32 = options.keeps_fp32})});
    if (Adapter* adapter = table.adapter()) {
      const layout::TensorSpec& weight = matrices.back().front()->spec();
      options.is_router ? adapter->add_router(weight) : adapter->add_linear(weight);
    }
    if (options.bias) biases.push_back(&table.add({module + ".bias", {outputs}, Role::Vector, Fill::Zeros}));
  }
  weight_ = &table.add_weight(std::move(matrices), /*experts=*/1, options.absorbed);
  if (options.bias) bias_ = &table.add_vector(std::move(biases));
  for (size_t i = 0; i < parts.size(); ++i) {
    require(parts.size() == 1 || !is_row_parallel(i), "the tensor-parallel plan cuts the inputs of ",
            parts[i].module, ", which it shares with other layers; cut its outputs instead");
  }
  if (split().style == Style::Row) inputs_ = split().own().front();
}

bool Linear::is_row_parallel(size_t part) const {
  return split(part).style == Style::Row || split(part).style == Style::SlicingRow;
}

ops::Tensors Linear::operator()(const at::Tensor& x, const ForwardContext& context, bool needs_values) const {
  at::Tensor input = x;
  if (split().style == Style::SlicingRow) {
    input = x.narrow(1, split().own().front().begin, split().own().front().size());
  }
  ops::Tensors outputs;
  if (context.is_generation()) {
    const at::Tensor fused = generation_product(input, context);
    outputs = parts() == 1 ? ops::Tensors{fused} : fused.split_with_sizes(weight_->widths(), 1);
  } else {
    for (size_t i = 0; i < parts(); ++i) outputs.push_back(training_product(i, input, context, needs_values));
  }
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = combine_ranks(i, outputs[i], context);
  return outputs;
}

at::Tensor Linear::gated(const at::Tensor& x, ops::Activation activation,
                         const ForwardContext& context) const {
  const auto is_local = [&](size_t part) {
    return split(part).style == Style::Whole || split(part).style == Style::Column;
  };
  const bool can_fuse = context.is_generation() && bias_ == nullptr && is_local(0) && is_local(parts() - 1) &&
                        weight_->packed_loras(context.adapters, x.size(0)).empty();
  return can_fuse ? ops::gated_linear(x, weight_->packed().front(), activation)
                  : gate((*this)(x, context), activation);
}

at::Tensor Linear::training_product(size_t part, const at::Tensor& x, const ForwardContext& context,
                                    bool needs_values) const {
  ops::Parameter* bias = bias_ == nullptr || is_row_parallel() ? nullptr : &bias_->get(context, part);
  const LoraFactors* lora = weight_->lora(part);
  const bool is_dora = lora != nullptr && lora->magnitude != nullptr;
  ops::ForwardOptions options = weight_->forward_options(context);
  options.needs_values = needs_values || is_dora;  // The gradient of DoRA's gains reads the product.
  // The bias comes last in fp32, as in generation, and with DoRA, whose gains must not scale it.
  const bool bias_is_last = is_dora || (lora != nullptr && x.scalar_type() == at::kFloat);
  if (bias == nullptr || !bias_is_last) {
    return adapted_product(part, x, weight_->linear(x, part, bias, options), context);
  }
  const at::Tensor product = adapted_product(part, x, weight_->linear(x, part, nullptr, options), context);
  return (product + bias->tracked_fp32()).to(x.scalar_type());
}

at::Tensor Linear::adapted_product(size_t part, const at::Tensor& x, const at::Tensor& base,
                                   const ForwardContext& context) const {
  if (context.adapters.is_off()) return base;
  const std::vector<AdapterMap::Run> runs = context.adapters.runs(x.size(0));
  for (const AdapterMap::Run& run : runs) {
    ensure(run.adapter <= kOwnAdapter, "only a model's own adapter can be trained");
    if (run.adapter != kNoAdapter || table_.adapter() == nullptr) continue;
    const std::string& shared = table_.adapter()->shared_change(/*in_training=*/true);
    ensure(shared.empty(), "the adapter changes ", shared, ", which all rows share");
  }
  const LoraFactors* lora = weight_->lora(part);
  if (lora == nullptr || (runs.size() == 1 && runs[0].adapter == kNoAdapter)) return base;

  const Dropout dropout{weight_->spec(part).name, table_.lora()->dropout};
  const at::Tensor input = dropout(x, context, lora->down->spec().whole_shape()[1],
                                   is_row_parallel() ? split().own().front().begin : 0);
  const auto multiply = [&](const at::Tensor& rows) {
    return weight_->linear(rows, part, nullptr, weight_->forward_options(context));
  };
  at::Tensor adapted = lora->apply(multiply, base, input, dropout.is_active(context),
                                   weight_->lora_norms(part, table_.group()));
  if (runs.size() == 1) return adapted;
  ops::Tensors chosen;
  for (const auto& [adapter, rows] : runs)
    chosen.push_back((adapter == kOwnAdapter ? adapted : base).slice(0, rows.begin, rows.end));
  return at::cat(chosen);
}

at::Tensor Linear::generation_product(const at::Tensor& x, const ForwardContext& context) const {
  const at::Tensor bias = bias_ == nullptr || is_row_parallel() ? at::Tensor() : bias_->get(context).value();
  const ops::PackedWeight& base = weight_->packed().front();
  const std::vector<ops::PackedLora::Run> updates = weight_->packed_loras(context.adapters, x.size(0));
  if (updates.empty()) return ops::linear(x, base, bias);
  // All rows share one product with the base. The bias comes last, because DoRA's gains must not scale it.
  const at::Tensor output = ops::linear(x, base);
  ops::PackedLora::apply(updates, x, output);
  return bias.defined() ? output.add_(bias) : output;
}

at::Tensor Linear::combine_ranks(size_t part, const at::Tensor& output, const ForwardContext& context) const {
  const std::string& name = weight_->spec(part).name;
  if (split(part).style == Style::GatheredColumn) return table_.group().gather(output, split(part), name);
  if (!is_row_parallel()) return output;
  const at::Tensor sum = table_.group().sum(output, name);
  return bias_ == nullptr ? sum : (sum + bias_->get(context).tracked_fp32()).to(sum.scalar_type());
}

void Linear::join(tensor_parallel::Region& region,
                  const std::vector<tensor_parallel::LayerKind>& kinds) const {
  for (size_t i = 0; i < kinds.size(); ++i) region.members.push_back({weight_->spec(i).name, kinds[i]});
}

bool Linear::describe(Description& description) const {
  bool needs_input = false;
  for (size_t i = 0; i < parts(); ++i) {
    needs_input |= weight_->spec(i).trainable;
    const LoraFactors* lora = weight_->lora(i);
    if (lora == nullptr) continue;
    const layout::TensorSpec& down = lora->down->spec();
    // The gradient of DoRA's magnitudes needs the output that they scale.
    if (lora->magnitude != nullptr) description.save(description.value_bytes() * weight_->widths()[i]);
    description.save(description.value_bytes() * down.shape[0]);
    if (table_.lora()->dropout > 0) {
      description.save((description.value_bytes() + 1) * inputs_.size());  // Dropout's output and mask.
    } else {
      needs_input |= down.trainable;
    }
  }
  return needs_input;
}

std::vector<Linear::Part> parts_named(const std::string& module, const std::vector<std::string>& names,
                                      const std::vector<int64_t>& widths) {
  if (names.size() == 1) {
    return {{module + names[0], std::accumulate(widths.begin(), widths.end(), int64_t{0})}};
  }
  std::vector<Linear::Part> parts;
  parts.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) parts.push_back({module + names[i], widths[i]});
  return parts;
}

at::Tensor gate(const ops::Tensors& gate_up, ops::Activation activation) {
  const ops::Tensors pair = gate_up.size() == 1 ? gate_up[0].chunk(2, 1) : gate_up;
  return ops::gated_activation(pair[0], pair[1], activation);
}

}  // namespace shoal::nn
