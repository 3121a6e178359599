#include "shoal/nn/moe.h"

namespace shoal::nn {

MoE::MoE(const Scope& scope, const MoeSpec& spec)
    : spec_(spec),
      layer_(scope.layer),
      jitter_{scope.prefix + "router_jitter", spec.router_jitter},
      router_(scope.table, {{scope.prefix + spec.names.router, spec.num_experts}},
              {.inputs = scope.hidden_size, .use = layout::Use::Router, .adaptable = false}),
      experts_(scope.table, {.module = scope.prefix + spec.names.module,
                             .up = spec.names.each.up,
                             .down = spec.names.each.down,
                             .stacked = spec.names.stacked,
                             .count = spec.num_experts,
                             .hidden_size = scope.hidden_size,
                             .intermediate_size = spec.intermediate_size}) {
  if (!spec.shared) return;
  shared_.emplace(scope, spec.shared->mlp);
  shared_gate_.emplace(Linear(scope.table, {{scope.prefix + spec.shared->gate, 1}},
                              {.inputs = scope.hidden_size, .use = layout::Use::Router}));
}

at::Tensor MoE::forward(const at::Tensor& input, const ForwardContext& context) const {
  const at::Tensor x = jitter_.jitter(input, context);  // As in Mixtral, the experts see the noise too.
  at::Tensor routed = experts_(x, route(x, context), context);
  if (!shared_) return routed;
  const at::Tensor gate = ops::activate((*shared_gate_)(x, context)[0], ops::Activation::Sigmoid);
  return routed + gate * shared_->forward(x, context);
}

ops::Routing MoE::route(const at::Tensor& x, const ForwardContext& context) const {
  // The logits are fp32 whatever the weights' dtype, because 16-bit ones would often tie.
  const at::Tensor logits = router_(x.to(at::kFloat), context)[0];
  const auto [best, experts] = logits.topk(spec_.top_k, 1);
  ops::Routing routing{experts, spec_.renormalize ? best.softmax(1) : logits.softmax(1).gather(1, experts)};
  if (context.balance) routing.weights = context.balance->observe(layer_, logits.softmax(1), routing);
  return routing;
}

bool MoE::describe(Description& description) const {
  const double value = description.value_bytes();
  const double hidden = router_.inputs().size();
  experts_.describe(description, spec_.top_k);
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
