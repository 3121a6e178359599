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

OptimizerKind Optimizer::kind_for(const layout::TensorSpec& spec) const {
  const bool left_to_adam = settings_.kind == OptimizerKind::Muon && spec.role != layout::Role::Matrix;
  return left_to_adam ? OptimizerKind::AdamW : settings_.kind;
}

std::vector<std::string> Optimizer::state_names(const layout::TensorSpec& spec) const {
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
      if (settings_.momentum == 0) return {};
      [[fallthrough]];
    case OptimizerKind::Muon:
      return {"momentum_buffer"};
  }
  fail("unknown optimizer");
}

Rule Optimizer::rule(const layout::TensorSpec& spec, const Schedule::Values& now, int64_t step) const {
  const bool spared = settings_.decay_spares_vectors && spec.role == layout::Role::Vector;
  const StepContext in{settings_, now, step, spared ? 0 : settings_.weight_decay};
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
  const int64_t rows = shape[shape.size() - 2], columns = shape.back();
  const int64_t heads = settings_.per_head_muon ? spec.heads : 1;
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
  for (const at::Tensor& matrix : direction.view({blocks.matrices, -1, spec.whole_shape().back()}).unbind()) {
    for (const at::Tensor& block : matrix.chunk(blocks.heads, spec.transposed ? 1 : 0)) {
      block.copy_(newton_schulz(block.contiguous(), settings_.ns_method, scale));
    }
  }
}

double Optimizer::orthogonalize_cost(const layout::TensorSpec& spec) const {
  const Blocks blocks = muon_blocks(spec);
  const auto side = static_cast<double>(std::min(blocks.outputs, blocks.inputs));
  return side * (static_cast<double>(spec.whole_elements()) +
                 2 * side * side * static_cast<double>(blocks.matrices * blocks.heads));
}

double Optimizer::trust_ratio(double weight_norm, double direction_norm) const {
  if (weight_norm == 0 || direction_norm == 0) return 1;
  return std::clamp(weight_norm / direction_norm, settings_.min_coeff, settings_.max_coeff);
}

std::string Optimizer::describe_split(std::span<const layout::TensorSpec> specs) const {
  if (settings_.kind != OptimizerKind::Muon) return "";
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
