#include "shoal/nn/moe.h"

#include "shoal/backend/ops/packed_experts.h"

namespace shoal::nn {

MoE::MoE(const Scope& scope, const MoeSpec& spec)
    : group_(scope.table.group()),
      spec_(spec),
      layer_(scope.layer),
      jitter_{scope.prefix + "router_jitter", spec.router_jitter},
      router_(scope.table, {{scope.prefix + spec.names.router, spec.num_experts}},
              {.inputs = scope.hidden_size, .use = layout::Use::Router, .adaptable = false}) {
  add_experts(scope);
  if (!spec.shared) return;
  shared_.emplace(scope, spec.shared->mlp);
  shared_gate_.emplace(Linear(scope.table, {{scope.prefix + spec.shared->gate, 1}},
                              {.inputs = scope.hidden_size, .use = layout::Use::Router}));
}

void MoE::add_experts(const Scope& scope) {
  const ExpertNames& names = spec_.names;
  std::vector<Weight::Part> gate_up(names.each.up.size());
  Weight::Part down;
  const int64_t up_width = 2 * spec_.intermediate_size / std::ssize(gate_up);
  for (int64_t expert = 0; expert < (names.stacked ? 1 : spec_.num_experts); ++expert) {
    const auto add = [&](const std::string& name, std::vector<int64_t> shape, layout::Use use) {
      if (names.stacked) shape.insert(shape.begin(), spec_.num_experts);
      const std::string tensor = names.stacked ? name : concat(expert, ".", name, ".weight");
      return &scope.table.add({.name = scope.prefix + names.module + tensor, .shape = shape, .use = use});
    };
    for (size_t i = 0; i < gate_up.size(); ++i)
      gate_up[i].push_back(add(names.each.up[i], {up_width, scope.hidden_size}, layout::Use::Other));
    down.push_back(add(names.each.down, {scope.hidden_size, spec_.intermediate_size}, layout::Use::Down));
  }
  gate_up_ = &scope.table.add_weight(std::move(gate_up), spec_.num_experts);
  down_ = &scope.table.add_weight({down}, spec_.num_experts);
}

at::Tensor MoE::forward(const at::Tensor& input, const ForwardContext& context) const {
  const at::Tensor x = add_jitter(input, context);  // As in Mixtral, the experts see the noise too.
  const ops::Routing routing = route(x, context);
  at::Tensor routed = context.is_generation()
                          ? ops::mix_experts(x, {gate_up_->packed(), down_->packed()}, routing)
                          : mix_for_training(x, routing);
  if (down_->spec().split.cuts()) routed = group_.sum(routed, down_->spec().name);
  if (!shared_) return routed;
  const at::Tensor gate = ops::activate((*shared_gate_)(x, context)[0], ops::Activation::Sigmoid);
  return routed + gate * shared_->forward(x, context);
}

// Multiplies each element by a number between 1 - rate and 1 + rate.
at::Tensor MoE::add_jitter(const at::Tensor& x, const ForwardContext& context) const {
  if (!jitter_.is_active(context)) return x;
  const at::Tensor draws =
      ops::uniform_rows(ops::token_keys(context.offsets, jitter_.keys(context), x.size(1)), x.size(1));
  return x * (1 + jitter_.rate * (2 * draws - 1)).to(x.scalar_type());
}

ops::Routing MoE::route(const at::Tensor& x, const ForwardContext& context) const {
  // The logits are fp32 whatever the weights' dtype, because 16-bit ones would often tie.
  const at::Tensor logits = router_(x.to(at::kFloat), context)[0];
  const auto [best, experts] = logits.topk(spec_.top_k, 1);
  ops::Routing routing{experts, spec_.renormalize ? best.softmax(1) : logits.softmax(1).gather(1, experts)};
  if (context.balance) routing.weights = context.balance->observe(layer_, logits.softmax(1), routing);
  return routing;
}

at::Tensor MoE::mix_for_training(const at::Tensor& x, const ops::Routing& routing) const {
  const ops::ExpertGroups groups(routing, spec_.num_experts);
  const at::Tensor inputs = groups.spread(x);
  ops::Tensors gate_up;
  for (size_t i = 0; i < gate_up_->widths().size(); ++i)
    gate_up.push_back(gate_up_->grouped_linear(groups, inputs, i));
  return groups.combine(down_->grouped_linear(groups, gate(gate_up, ops::Activation::Silu), 0));
}

void MoE::describe_experts(Description& description) const {
  using tensor_parallel::LayerKind;
  tensor_parallel::Region& region = description.regions.emplace_back();
  region.axis = tensor_parallel::Region::Axis::Features;
  const auto add = [&](const Weight& weight, LayerKind kind) {
    for (const Weight::Part& part : weight.parts()) {
      for (const ops::Parameter* matrix : part) region.members.push_back({matrix->spec().name, kind, true});
    }
  };
  add(*gate_up_, gate_up_->parts().size() == 1 ? LayerKind::FusedGateUp : LayerKind::Up);
  add(*down_, LayerKind::Output);

  const int64_t hidden = down_->widths().front(), width = down_->spec().shape.back(), top_k = spec_.top_k;
  const double value = description.value_bytes();
  description.inactive_weights += 3 * (spec_.num_experts - top_k) * width * hidden;
  // Each visit saves the expert's input, its output, three intermediate tensors and the routing's indices.
  description.save(top_k * (value * (2 * hidden + 3 * width) + 5 * kIndexBytes));
  // The outputs are weighted and summed in fp32.
  description.need_scratch(top_k *
                           std::max((value < kFp32Bytes ? 3 : 2) * kFp32Bytes * hidden, 2 * value * width));
}

bool MoE::describe(Description& description) const {
  const double value = description.value_bytes();
  const double hidden = router_.inputs().size();
  describe_experts(description);
  description.save(2 * kFp32Bytes * spec_.num_experts);  // The router's logits and probabilities.
  if (jitter_.rate > 0) description.save(value * hidden);
  bool needs_input = router_.describe(description);
  if (needs_input && value < kFp32Bytes) {  // The router saves its own fp32 copy instead.
    description.save(kFp32Bytes * hidden);
    needs_input = false;
  }
  if (!shared_) return needs_input;
  description.save(value * hidden);  // The shared expert's output, for its gate's gradient.
  needs_input |= shared_->describe(description);
  for (auto& member : description.regions.back().members) member.in_expert = true;
  return needs_input;
}

}  // namespace shoal::nn
