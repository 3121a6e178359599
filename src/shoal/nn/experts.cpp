#include "shoal/nn/experts.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/packed_experts.h"

namespace shoal::nn {

Experts::Experts(const Scope& scope, const ExpertNames& names, const ExpertsSpec& spec)
    : group_(scope.table.group()), spec_(spec) {
  const std::string prefix = scope.prefix + names.module;
  std::vector<Weight::Part> gate_up(names.each.up.size());
  Weight::Part down;
  const int64_t up_width = 2 * spec.intermediate_size / std::ssize(gate_up);
  for (int64_t expert = 0; expert < (names.stacked ? 1 : spec.count); ++expert) {
    const auto add = [&](const std::string& name, std::vector<int64_t> shape, layout::Use use) {
      if (spec.transposed) std::swap(shape[0], shape[1]);
      if (names.stacked) shape.insert(shape.begin(), spec.count);
      const std::string tensor = names.stacked ? name : concat(expert, ".", name, ".weight");
      return &scope.table.add(
          {.name = prefix + tensor, .shape = shape, .transposed = spec.transposed, .use = use});
    };
    for (size_t i = 0; i < gate_up.size(); ++i)
      gate_up[i].push_back(add(names.each.up[i], {up_width, scope.hidden_size}, layout::Use::Other));
    down.push_back(add(names.each.down, {scope.hidden_size, spec.intermediate_size}, layout::Use::Down));
  }
  if (Adapter* adapter = scope.table.adapter()) adapter->add_experts(gate_up, down, spec.count);
  gate_up_ = &scope.table.add_weight(std::move(gate_up), spec.count);
  down_ = &scope.table.add_weight({down}, spec.count);
  if (!spec.bias) return;
  const auto add_bias = [&](const std::string& stack, int64_t outputs) {
    return &scope.table.add_vector(
        {prefix + stack + "_bias", {spec.count, outputs}, layout::Role::Vector, layout::Fill::Zeros});
  };
  gate_up_bias_ = add_bias(names.each.up[0], up_width);
  down_bias_ = add_bias(names.each.down, scope.hidden_size);
}

at::Tensor Experts::operator()(const at::Tensor& x, const ops::Routing& routing,
                               const ForwardContext& context) const {
  if (context.is_generation() && x.size(0) == 0) return x;
  const at::Tensor term =
      context.is_generation() ? mix_in_generation(x, routing, context) : mix_grouped(x, routing, context);
  return down_->spec().split.cuts() ? group_.sum(term, down_->spec().name) : term;
}

// The fused kernels know neither adapters nor padded inputs, and the grouped form rounds differently. So each
// token takes the form that its own adapter calls for, whatever the other tokens take.
at::Tensor Experts::mix_in_generation(const at::Tensor& x, const ops::Routing& routing,
                                      const ForwardContext& context) const {
  const bool is_padded = down_->packed().front().is_padded();
  if (!is_padded && !gate_up_->has_packed_lora() && !down_->has_packed_lora()) return mix_packed(x, routing);
  std::vector<int64_t> fused, grouped;
  std::vector<AdapterId> adapters;
  for (const auto& [adapter, rows] : context.adapters.runs(x.size(0))) {
    const bool is_grouped =
        is_padded || gate_up_->has_packed_lora(adapter) || down_->has_packed_lora(adapter);
    for (int64_t row = rows.begin; row < rows.end; ++row) (is_grouped ? grouped : fused).push_back(row);
    adapters.resize(grouped.size(), adapter);
  }
  if (grouped.empty()) return mix_packed(x, routing);
  if (fused.empty()) return mix_grouped(x, routing, context, adapters);
  at::Tensor mixed = at::empty_like(x);
  for (const bool is_fused : {true, false}) {
    const at::Tensor tokens = accelerator::upload(is_fused ? fused : grouped),
                     rows = x.index_select(0, tokens);
    const ops::Routing routes{routing.experts.index_select(0, tokens),
                              routing.weights.index_select(0, tokens)};
    mixed.index_copy_(0, tokens,
                      is_fused ? mix_packed(rows, routes) : mix_grouped(rows, routes, context, adapters));
  }
  return mixed;
}

at::Tensor Experts::mix_packed(const at::Tensor& x, const ops::Routing& routing) const {
  ops::PackedExperts experts{gate_up_->packed(), down_->packed(), spec_.activation, spec_.interleaved};
  if (spec_.bias) experts.gate_up_bias = gate_up_bias_->packed().value();
  if (spec_.bias && adds_down_bias()) experts.down_bias = down_bias_->packed().value();
  return ops::mix_experts(x, experts, routing);
}

at::Tensor Experts::mix_grouped(const at::Tensor& x, const ops::Routing& routing,
                                const ForwardContext& context, const std::vector<AdapterId>& adapters) const {
  const ops::ExpertGroups groups(routing, spec_.count);
  std::vector<AdapterId> of_rows;
  if (context.is_generation()) {
    const at::Tensor spread = groups.spread(accelerator::upload(adapters)).cpu();
    of_rows.assign(spread.const_data_ptr<int64_t>(), spread.const_data_ptr<int64_t>() + spread.numel());
  }
  ops::Tensors gate_up = gate_up_->grouped_linear(groups, groups.spread(x), context, of_rows);
  if (spec_.bias) gate_up[0] = groups.add_bias(gate_up[0], gate_up_bias_->get(context).tracked_fp32());
  if (gate_up.size() == 1) gate_up = ops::split_gate_up(gate_up[0], spec_.interleaved);
  at::Tensor outputs = down_->grouped_linear(
      groups, ops::gated_activation(gate_up[0], gate_up[1], spec_.activation), context, of_rows)[0];
  if (spec_.bias) {
    // The other ranks add zeros, so that every rank gives the bias a gradient.
    const at::Tensor bias = down_bias_->get(context).tracked_fp32();
    outputs = groups.add_bias(outputs, adds_down_bias() ? bias : bias * 0);
  }
  // Training in fp32 sums as generation would, which comes here only with an adapter.
  const bool is_adapted = gate_up_->lora() != nullptr || down_->lora() != nullptr;
  const bool in_order = context.is_generation() || (is_adapted && x.scalar_type() == at::kFloat);
  return in_order ? groups.combine_in_order(outputs) : groups.combine(outputs);
}

void Experts::describe(Description& description, int64_t top_k) const {
  using tensor_parallel::LayerKind;
  tensor_parallel::Region& region = description.regions.emplace_back();
  region.axis = tensor_parallel::Region::Axis::Features;
  const auto add = [&](const Weight& weight, LayerKind kind) {
    for (const Weight::Part& part : weight.parts()) {
      for (const ops::Parameter* matrix : part) region.members.push_back({matrix->spec().name, kind, true});
    }
  };
  const LayerKind fused = spec_.interleaved ? LayerKind::InterleavedGateUp : LayerKind::FusedGateUp;
  add(*gate_up_, gate_up_->parts().size() == 1 ? fused : LayerKind::Up);
  add(*down_, LayerKind::Output);

  const int64_t hidden = output_width(down_->spec()), width = input_width(down_->spec());
  const double value = description.value_bytes();
  description.inactive_weights += 3 * (spec_.count - top_k) * width * hidden;
  // Each visit saves the expert's output, its gate and up projections, and the routing's indices.
  description.save(top_k * (value * (hidden + 2 * width) + 5 * kIndexBytes));
  for (const Weight* weight : {gate_up_, down_}) {
    bool needs_input = !weight->is_packed_only();
    for (size_t part = 0; part < weight->parts().size(); ++part) {
      const LoraFactors* lora = weight->lora(part);
      if (lora == nullptr) continue;
      needs_input = true;
      // LoRA saves its input in fp32 and that of its second factor, and a copy of that factor.
      const layout::TensorSpec& down = lora->down->spec();
      const int64_t rank = down.shape[0] / lora->experts;
      description.save(top_k * kFp32Bytes * ((value < kFp32Bytes ? down.shape[1] : 0) + rank));
      description.current().saved.fixed += kFp32Bytes * spec_.count * rank * weight->widths()[part];
    }
    if (needs_input) description.save(top_k * value * input_width(weight->spec()));
  }
  // The outputs are weighted and summed in fp32.
  description.need_scratch(top_k *
                           std::max((value < kFp32Bytes ? 3 : 2) * kFp32Bytes * hidden, 2 * value * width));
}

}  // namespace shoal::nn
