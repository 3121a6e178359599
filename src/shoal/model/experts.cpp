#include "shoal/model/experts.h"

#include "shoal/ops/linear.h"

namespace shoal::model {

Experts::Experts(ParameterTable& table, const std::string& block, const ModelConfig& config, int64_t layer)
    : group_(table.group()),
      settings_(config.experts),
      layer_(layer),
      router_(table, {{block + config.names.experts.router, settings_.count}},
              {.inputs = config.hidden_size, .adaptable = false}) {
  add_experts(table, block + config.names.experts.module, config);
  if (settings_.shared_size == 0) return;
  const std::string module = block + config.names.mlp_module + "shared_expert";
  shared_.emplace(Shared{Mlp(table, module + ".", config, settings_.shared_size),
                         Projection(table, {{module + "_gate", 1}}, {config.hidden_size})});
}

void Experts::add_experts(ParameterTable& table, const std::string& module, const ModelConfig& config) {
  const ExpertNames& names = config.names.experts;
  const int64_t hidden = config.hidden_size;
  if (names.stacked) {
    ops::Parameter& gate_up =
        table.add({module + names.each.up[0], {settings_.count, 2 * settings_.size, hidden}});
    ops::Parameter& down = table.add({module + names.each.down, {settings_.count, hidden, settings_.size}});
    for (int64_t i = 0; i < settings_.count; ++i) experts_.push_back({{&gate_up}, &down, i});
    return;
  }
  for (int64_t i = 0; i < settings_.count; ++i) {
    const auto add = [&](const std::string& name, int64_t outputs, int64_t inputs) {
      return &table.add({concat(module, i, ".", name, ".weight"), {outputs, inputs}});
    };
    experts_.push_back(
        {{add(names.each.up[0], settings_.size, hidden), add(names.each.up[1], settings_.size, hidden)},
         add(names.each.down, hidden, settings_.size)});
  }
}

void Experts::pack(const Packing& packing) {
  router_.pack(packing);
  for (const Expert& expert : experts_) {
    std::vector<const layout::TensorSpec*> gate_up;
    gate_up.reserve(expert.gate_up.size());
    for (const ops::Parameter* matrix : expert.gate_up) gate_up.push_back(&matrix->spec());
    packed_.push_back(
        {packing.pack(gate_up, expert.slab), packing.pack({&expert.down->spec()}, expert.slab)});
  }
  if (!shared_) return;
  shared_->mlp.pack(packing);
  shared_->gate.pack(packing);
}

at::Tensor Experts::operator()(const at::Tensor& x, const Sequences& sequences) const {
  const ops::Routing routing = route(x, sequences);
  at::Tensor mixed = packed_.empty() ? mix_differentiably(x, routing) : ops::mix_experts(x, packed_, routing);
  if (const layout::TensorSpec& down = experts_.front().down->spec(); down.split.cuts()) {
    mixed = group_.sum(mixed, down.name);
  }
  if (!shared_) return mixed;
  const at::Tensor openness = ops::activate(shared_->gate(x, sequences)[0], ops::Activation::Sigmoid);
  return mixed + openness * shared_->mlp(x, sequences);
}

ops::Routing Experts::route(const at::Tensor& x, const Sequences& sequences) const {
  // In fp32 whatever the weights are, since rounded logits would tie.
  const at::Tensor logits = router_(x.to(at::kFloat), sequences)[0];
  const auto [best, experts] = logits.topk(settings_.per_token, 1);
  ops::Routing routing{experts,
                       settings_.renormalize ? best.softmax(1) : logits.softmax(1).gather(1, experts)};
  if (sequences.balance) routing.weights = sequences.balance->observe(layer_, logits.softmax(1), routing);
  return routing;
}

// Every expert runs, if only on no tokens. An idle one thus gets a zero gradient, and is updated like the
// rest.
at::Tensor Experts::mix_differentiably(const at::Tensor& x, const ops::Routing& routing) const {
  const at::Tensor choices = routing.experts.flatten();
  const at::Tensor order = choices.argsort(/*stable=*/true, 0);
  const at::Tensor counts = choices.bincount({}, settings_.count).cpu();
  // By way of fp32, in which backward then sums each token's gradients.
  const ops::Tensors inputs = x.to(at::kFloat)
                                  .index_select(0, order.floor_divide(settings_.per_token))
                                  .to(x.scalar_type())
                                  .split_with_sizes({counts.data_ptr<int64_t>(), experts_.size()});
  ops::Tensors outputs;
  for (size_t i = 0; i < experts_.size(); ++i) {
    const Expert& expert = experts_[i];
    ops::Tensors gate_up;
    for (ops::Parameter* matrix : expert.gate_up) {
      gate_up.push_back(ops::linear(inputs[i], *matrix, nullptr, expert.slab));
    }
    outputs.push_back(ops::linear(gate(gate_up), *expert.down, nullptr, expert.slab));
  }
  const at::Tensor by_token =
      at::cat(outputs).index_select(0, order.argsort()).unflatten(0, routing.experts.sizes());
  return (by_token * routing.weights.unsqueeze(2)).sum(1).to(x.scalar_type());
}

}  // namespace shoal::model
