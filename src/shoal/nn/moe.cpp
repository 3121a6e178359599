#include "shoal/nn/moe.h"

namespace shoal::nn {

using layout::Use;

MoE::MoE(ParameterTable& table, const std::string& block, const ModelConfig& config, int64_t layer)
    : settings_(config.experts),
      layer_(layer),
      jitter_{block + "router_jitter", config.noise.router_jitter},
      router_(table, {{block + config.names.experts.router, settings_.count}},
              {.inputs = config.hidden_size, .use = Use::Router, .adaptable = false}),
      experts_(table, {block + config.names.experts.module, config.names.experts.each.up,
                       config.names.experts.each.down, config.names.experts.stacked, settings_.count,
                       config.hidden_size, settings_.size}) {
  if (settings_.shared_size == 0) return;
  const std::string module = block + config.names.mlp_module + "shared_expert";
  shared_.emplace(
      Shared{Mlp(table, module + ".", config, settings_.shared_size),
             Linear(table, {{module + "_gate", 1}}, {.inputs = config.hidden_size, .use = Use::Router})});
}

at::Tensor MoE::operator()(const at::Tensor& input, const ForwardContext& context) const {
  const at::Tensor x = jitter_.jitter(input, context);  // As in Mixtral, the experts see it too.
  at::Tensor mixed = experts_(x, route(x, context), context);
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

}  // namespace shoal::nn
