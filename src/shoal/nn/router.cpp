#include "shoal/nn/router.h"

#include <cmath>

#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/functional.h"

namespace shoal::nn {

Router::Router(const Scope& scope, const std::string& name, int64_t num_experts, const RouterSpec& spec)
    : spec_(spec),
      layer_(scope.layer),
      num_experts_(num_experts),
      linear_(scope.table, {{scope.prefix + name, num_experts}},
              {.inputs = scope.hidden_size,
               .bias = spec.bias,
               .use = layout::Use::Router,
               .is_router = true,
               .keeps_fp32 = spec.scoring == RouterSpec::Scoring::Sigmoid}) {
  using layout::Fill, layout::Role;
  if (spec.scoring == RouterSpec::Scoring::Sigmoid) {
    correction_bias_ = &scope.table.add_buffer({.name = scope.prefix + name + ".e_score_correction_bias",
                                                .shape = {num_experts},
                                                .role = Role::Vector,
                                                .fill = Fill::Zeros,
                                                .keeps_fp32 = true});
  }
  if (!spec.scales) return;
  const auto add_scale = [&](const std::string& vector, int64_t size) {
    return &scope.table.add_vector({scope.prefix + vector, {size}, Role::Vector, Fill::Ones});
  };
  input_scale_ = add_scale(spec.scales->input, scope.hidden_size);
  expert_scale_ = add_scale(spec.scales->experts, num_experts);
}

ops::Routing Router::operator()(const at::Tensor& x, const ForwardContext& context) const {
  const at::Tensor all = logits(x, context);
  ops::Routing routing = spec_.scoring == RouterSpec::Scoring::Softmax ? choose_by_softmax(all)
                                                                       : choose_by_sigmoid(all, context);
  if (spec_.scale != 1) routing.weights = routing.weights * spec_.scale;
  if (expert_scale_ != nullptr) {
    // Gathering within each token's row keeps backward deterministic on a GPU, which indexing would not.
    const at::Tensor scales = expert_scale_->get(context).tracked_fp32().expand_as(all);
    routing.weights = routing.weights * scales.gather(1, routing.experts);
  }
  if (context.balance) routing.weights = context.balance->observe(layer_, all.softmax(1), routing);
  return routing;
}

at::Tensor Router::logits(const at::Tensor& x, const ForwardContext& context) const {
  at::Tensor input = x.to(at::kFloat);
  if (spec_.scales) {
    input =
        ops::rms_norm(input, input_scale_->get(context), spec_.scales->epsilon) * std::pow(x.size(1), -0.5);
  }
  return linear_(input, context)[0];
}

ops::Routing Router::choose_by_softmax(const at::Tensor& logits) const {
  const auto [best, experts] = logits.topk(spec_.top_k, 1);
  return {experts, spec_.renormalize ? best.softmax(1) : logits.softmax(1).gather(1, experts)};
}

ops::Routing Router::choose_by_sigmoid(const at::Tensor& logits, const ForwardContext& context) const {
  constexpr double kLeastSum = 1e-20;
  const at::Tensor scores = ops::activate(logits, ops::Activation::Sigmoid);
  const at::Tensor corrected = scores.detach() + correction_bias_->get(context).value();
  const at::Tensor experts = std::get<1>(mask_other_groups(corrected).topk(spec_.top_k, 1));
  const at::Tensor weights = scores.gather(1, experts);
  return {experts, spec_.renormalize ? weights / (weights.sum(1, /*keepdim=*/true) + kLeastSum) : weights};
}

at::Tensor Router::mask_other_groups(const at::Tensor& scores) const {
  if (spec_.top_groups == spec_.groups) return scores;
  const at::Tensor grouped = scores.unflatten(1, {spec_.groups, num_experts_ / spec_.groups});
  const at::Tensor group_scores = std::get<0>(grouped.topk(2, 2)).sum(2);
  const at::Tensor kept = std::get<1>(group_scores.topk(spec_.top_groups, 1));
  const at::Tensor mask = at::full_like(group_scores, -INFINITY).scatter_(1, kept, 0);
  return (grouped + mask.unsqueeze(2)).flatten(1);
}

bool Router::describe(Description& description) const {
  const double fp32_input = kFp32Bytes * linear_.inputs().size();
  description.save(2 * kFp32Bytes * num_experts_);  // The logits and the scores.
  bool needs_input = linear_.describe(description);
  if (spec_.scales) {  // The linear layer saves the norm's output, and the norm its input.
    if (needs_input) description.save(fp32_input);
    needs_input = true;
  }
  if (!needs_input || description.dtype == DType::Fp32) return needs_input;
  description.save(fp32_input);  // It saves its own fp32 copy instead.
  return false;
}

}  // namespace shoal::nn
