#include "shoal/optim/optimizer.h"

#include <algorithm>
#include <cmath>

#include "shoal/base/error.h"
#include "shoal/optim/newton_schulz.h"

namespace shoal::optim {
namespace {

using config::OptimizerKind;

// Coefficients are worked out in double and rounded once.
float single(double value) { return static_cast<float>(value); }

kernels::Average average(double beta) { return {single(beta), single(1 - beta)}; }

kernels::Descend descent(double rate, double decay) { return {single(rate), single(1 - rate * decay)}; }

struct StepContext {
  const config::OptimizerSettings& settings;
  const Schedule::Values& now;
  int64_t step;
  double decay;

  double correction(double beta) const { return settings.bias_correction ? 1 - std::pow(beta, step) : 1; }
};

Rule adam(const StepContext& in, bool decoupled) {
  return {kernels::Adam{.first = average(in.now.beta1),
                        .second = average(in.now.beta2),
                        .rate = single(in.now.lr / in.correction(in.now.beta1)),
                        .root_factor = single(1 / std::sqrt(in.correction(in.now.beta2))),
                        .epsilon = single(in.settings.eps),
                        .coupled_decay = single(decoupled ? 0 : in.decay),
                        .shrink = single(decoupled ? 1 - in.now.lr * in.decay : 1)}};
}

Rule lion(const StepContext& in) {
  return {kernels::Lion{.blend = average(in.now.beta1),
                        .momentum = average(in.now.beta2),
                        .rate = single(in.now.lr),
                        .shrink = single(1 - in.now.lr * in.decay)}};
}

Rule adagrad(const StepContext& in) {
  return {kernels::Adagrad{
      .rate = single(in.now.lr), .epsilon = single(in.settings.eps), .coupled_decay = single(in.decay)}};
}

Rule sgd(const StepContext& in) {
  const double momentum = in.settings.momentum;
  if (momentum == 0) return {descent(in.now.lr, in.decay)};
  // As in PyTorch, the first gradient is not dampened.
  return {kernels::MomentumSgd{
      .momentum = {single(momentum), single(in.step == 1 ? 1 : 1 - in.settings.dampening)},
      .momentum_rate = single(in.now.lr * (in.settings.nesterov ? momentum : 1)),
      .gradient_rate = single(in.settings.nesterov ? in.now.lr : 0),
      .coupled_decay = single(in.decay)}};
}

Rule lamb(const StepContext& in) {
  const bool inside = in.settings.eps_inside_sqrt;
  return {kernels::LambDirection{.first = average(in.now.beta1),
                                 .second = average(in.now.beta2),
                                 .inner_epsilon = single(inside ? in.settings.eps : 0),
                                 .outer_epsilon = single(inside ? 0 : in.settings.eps),
                                 .decay = single(in.decay)},
          Shaping::TrustRatio,
          descent(in.now.lr * std::sqrt(in.correction(in.now.beta2)) / in.correction(in.now.beta1), 0)};
}

Rule muon(const StepContext& in) {
  return {kernels::MuonDirection{average(in.settings.momentum)}, Shaping::Orthogonalize,
          descent(in.now.muon_lr, in.decay)};
}

}  // namespace

void Rule::apply(float gradient_scale, const Chunk& chunk) const {
  if (!foreign) return apply_formula(formula, gradient_scale, chunk);
  foreign(chunk.after, chunk.gradient * gradient_scale);
  if (chunk.rounded.defined()) chunk.rounded.copy_(chunk.after.master);
}

Optimizer Optimizer::of_groups(std::vector<Group> groups) {
  Optimizer optimizer(config::OptimizerSettings{});
  optimizer.groups_ = std::move(groups);
  optimizer.scheduled_ = false;
  return optimizer;
}

void Optimizer::set_groups(std::vector<Group> groups) {
  ensure(groups.size() == groups_.size(), "the number of parameter groups has changed");
  for (size_t i = 0; i < groups.size(); ++i) {
    const config::OptimizerSettings& settings = groups[i].settings;
    require(settings.kind != OptimizerKind::Sgd ||
                (settings.momentum == 0) == (groups_[i].settings.momentum == 0),
            "the momentum of parameter group ", i,
            " has changed from or to 0, but its state was laid out at "
            "the start; use a tiny momentum in place of 0");
  }
  groups_ = std::move(groups);
}

OptimizerKind Optimizer::kind_for(const layout::TensorSpec& spec) const {
  const OptimizerKind kind = group_of(spec).settings.kind;
  return kind == OptimizerKind::Muon && spec.role != layout::Role::Matrix ? OptimizerKind::AdamW : kind;
}

std::vector<std::string> Optimizer::state_names(const layout::TensorSpec& spec) const {
  if (group_of(spec).foreign) return group_of(spec).foreign_states;
  switch (kind_for(spec)) {
    case OptimizerKind::AdamW:
    case OptimizerKind::Adam:
    case OptimizerKind::Lamb:
      return {"exp_avg", "exp_avg_sq"};
    case OptimizerKind::Lion:
      return {"exp_avg"};
    case OptimizerKind::Adagrad:
      return {"sum"};
    case OptimizerKind::Sgd:
      if (group_of(spec).settings.momentum == 0) return {};
      [[fallthrough]];
    case OptimizerKind::Muon:
      return {"momentum_buffer"};
  }
  fail("unknown optimizer");
}

Rule Optimizer::rule(const layout::TensorSpec& spec, const Schedule::Values& now, int64_t step) const {
  const auto& [settings, foreign, foreign_states] = group_of(spec);
  if (foreign) {
    return {
        .foreign = [update = foreign, name = spec.name](const Values& values, const at::Tensor& gradient) {
          update(name, values.master, gradient, values.state);
        }};
  }
  const Schedule::Values own{settings.lr, settings.muon_lr, settings.beta1, settings.beta2};
  const bool spared = settings.decay_spares_vectors && spec.role == layout::Role::Vector;
  const StepContext in{settings, scheduled_ ? now : own, step, spared ? 0 : settings.weight_decay};
  switch (kind_for(spec)) {
    case OptimizerKind::AdamW:
      return adam(in, true);
    case OptimizerKind::Adam:
      return adam(in, false);
    case OptimizerKind::Lion:
      return lion(in);
    case OptimizerKind::Adagrad:
      return adagrad(in);
    case OptimizerKind::Sgd:
      return sgd(in);
    case OptimizerKind::Lamb:
      return lamb(in);
    case OptimizerKind::Muon:
      return muon(in);
  }
  fail("unknown optimizer");
}

Optimizer::Blocks Optimizer::muon_blocks(const layout::TensorSpec& spec) const {
  const std::vector<int64_t> shape = spec.whole_shape();
  const bool convolves = shape.size() > 3;
  const int64_t rows = convolves ? shape.front() : shape[shape.size() - 2];
  const int64_t columns = convolves ? spec.whole_elements() / rows : shape.back();
  const int64_t heads = group_of(spec).settings.per_head_muon ? spec.heads : 1;
  return {.matrices = spec.whole_elements() / (rows * columns),
          .heads = heads,
          .outputs = (spec.transposed ? columns : rows) / heads,
          .inputs = spec.transposed ? rows : columns};
}

void Optimizer::orthogonalize(const layout::TensorSpec& spec, const at::Tensor& direction) const {
  const Blocks blocks = muon_blocks(spec);
  const double aspect = static_cast<double>(blocks.outputs) / static_cast<double>(blocks.inputs);
  const float scale = single(std::sqrt(std::max(1.0, aspect)));
  // The iteration commutes with transposing, so each matrix stays as it is stored.
  const int64_t columns = spec.transposed ? blocks.outputs * blocks.heads : blocks.inputs;
  for (const at::Tensor& matrix : direction.view({blocks.matrices, -1, columns}).unbind()) {
    for (const at::Tensor& block : matrix.chunk(blocks.heads, spec.transposed ? 1 : 0)) {
      block.copy_(newton_schulz(block.contiguous(), group_of(spec).settings.ns_method, scale));
    }
  }
}

double Optimizer::orthogonalize_cost(const layout::TensorSpec& spec) const {
  const Blocks blocks = muon_blocks(spec);
  const auto side = static_cast<double>(std::min(blocks.outputs, blocks.inputs));
  return side * (static_cast<double>(spec.whole_elements()) +
                 2 * side * side * static_cast<double>(blocks.matrices * blocks.heads));
}

double Optimizer::trust_ratio(const layout::TensorSpec& spec, double weight_norm,
                              double direction_norm) const {
  if (weight_norm == 0 || direction_norm == 0) return 1;
  const config::OptimizerSettings& settings = group_of(spec).settings;
  return std::clamp(weight_norm / direction_norm, settings.min_coeff, settings.max_coeff);
}

std::string Optimizer::describe_split(std::span<const layout::TensorSpec> specs) const {
  if (groups_.front().settings.kind != OptimizerKind::Muon) return "";
  const auto tally = [&](OptimizerKind kind) {
    int64_t tensors = 0, elements = 0;
    for (const layout::TensorSpec& spec : specs) {
      if (kind_for(spec) != kind) continue;
      ++tensors;
      elements += spec.whole_elements();
    }
    return concat(tensors, " tensors, ", elements, " values");
  };
  return concat("Muon updates the hidden matrices (", tally(OptimizerKind::Muon),
                ")\nAdamW updates embeddings, the output head and vectors (", tally(OptimizerKind::AdamW),
                ")");
}

}  // namespace shoal::optim
