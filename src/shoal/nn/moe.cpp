#include "shoal/nn/moe.h"

#include "shoal/backend/ops/expert_groups.h"

namespace shoal::nn {

using layout::Use;

MoE::MoE(ParameterTable& table, const std::string& block, const ModelConfig& config, int64_t layer)
    : group_(table.group()),
      settings_(config.experts),
      layer_(layer),
      jitter_{block + "router_jitter", config.noise.router_jitter},
      router_(table, {{block + config.names.experts.router, settings_.count}},
              {.inputs = config.hidden_size, .use = Use::Router, .adaptable = false}) {
  add_experts(table, block + config.names.experts.module, config);
  if (settings_.shared_size == 0) return;
  const std::string module = block + config.names.mlp_module + "shared_expert";
  shared_.emplace(
      Shared{Mlp(table, module + ".", config, settings_.shared_size),
             Linear(table, {{module + "_gate", 1}}, {.inputs = config.hidden_size, .use = Use::Router})});
}

void MoE::add_experts(ParameterTable& table, const std::string& module, const ModelConfig& config) {
  const ExpertNames& names = config.names.experts;
  const int64_t hidden = config.hidden_size;
  if (names.stacked) {
    gate_up_ = {{&table.add({module + names.each.up[0], {settings_.count, 2 * settings_.size, hidden}})}};
    down_ = {&table.add({.name = module + names.each.down,
                         .shape = {settings_.count, hidden, settings_.size},
                         .use = Use::Down})};
    return;
  }
  gate_up_.resize(2);
  for (int64_t i = 0; i < settings_.count; ++i) {
    const auto add = [&](const std::string& name, int64_t outputs, int64_t inputs, Use use = Use::Other) {
      return &table.add(
          {.name = concat(module, i, ".", name, ".weight"), .shape = {outputs, inputs}, .use = use});
    };
    for (const int half : {0, 1}) gate_up_[half].push_back(add(names.each.up[half], settings_.size, hidden));
    down_.push_back(add(names.each.down, hidden, settings_.size, Use::Down));
  }
}

void MoE::pack(const Packing& packing) {
  router_.pack(packing);
  const std::vector<int64_t>& shape = down_.front()->spec().shape;
  const int64_t hidden = shape[shape.size() - 2];
  const auto format = [&](const std::vector<Matrices>& groups) {
    std::vector<const layout::TensorSpec*> specs;
    for (const Matrices& matrices : groups) {
      for (const ops::Parameter* matrix : matrices) specs.push_back(&matrix->spec());
    }
    return packing.format(specs);
  };
  auto gate_ups = ops::PackedWeight::stack(settings_.count, 2 * shape.back(), hidden, format(gate_up_));
  auto downs = ops::PackedWeight::stack(settings_.count, hidden, shape.back(), format({down_}));
  const bool stacked = shape.size() == 3;
  for (int64_t i = 0; i < settings_.count; ++i) {
    const int64_t parameter = stacked ? 0 : i;
    const int64_t slab = stacked ? i : 0;
    int64_t first = 0;
    for (const Matrices& matrices : gate_up_) {
      first = packing.fill(gate_ups[i], first, matrices[parameter]->spec(), slab);
    }
    packing.fill(downs[i], 0, down_[parameter]->spec(), slab);
    packed_.push_back({std::move(gate_ups[i]), std::move(downs[i])});
  }
  if (!shared_) return;
  shared_->mlp.pack(packing);
  shared_->gate.pack(packing);
}

at::Tensor MoE::operator()(const at::Tensor& input, const ForwardContext& context) const {
  const at::Tensor x = jitter_.jitter(input, context);  // As in Mixtral, the experts see it too.
  const ops::Routing routing = route(x, context);
  at::Tensor mixed = packed_.empty() ? mix_differentiably(x, routing) : ops::mix_experts(x, packed_, routing);
  if (const layout::TensorSpec& down = down_.front()->spec(); down.split.cuts()) {
    mixed = group_.sum(mixed, down.name);
  }
  if (!shared_) return mixed;
  const at::Tensor openness = ops::activate(shared_->gate(x, context)[0], ops::Activation::Sigmoid);
  return mixed + openness * shared_->mlp(x, context);
}

ops::Routing MoE::route(const at::Tensor& x, const ForwardContext& context) const {
  // In fp32 whatever the weights are, since rounded logits would tie.
  const at::Tensor logits = router_(x.to(at::kFloat), context)[0];
  const auto [best, experts] = logits.topk(settings_.per_token, 1);
  ops::Routing routing{experts,
                       settings_.renormalize ? best.softmax(1) : logits.softmax(1).gather(1, experts)};
  if (context.balance) routing.weights = context.balance->observe(layer_, logits.softmax(1), routing);
  return routing;
}

at::Tensor MoE::mix_differentiably(const at::Tensor& x, const ops::Routing& routing) const {
  const ops::ExpertGroups groups(routing, settings_.count);
  const at::Tensor inputs = groups.spread(x);
  ops::Tensors gate_up;
  for (const Matrices& matrices : gate_up_) gate_up.push_back(groups.linear(inputs, matrices));
  return groups.combine(groups.linear(gate(gate_up), down_));
}

}  // namespace shoal::nn
