#include "shoal/training/optim/optimizer.h"

#include <algorithm>
#include <cmath>

#include "shoal/core/error.h"
#include "shoal/training/optim/newton_schulz.h"

namespace shoal::optim {
namespace {

using config::OptimizerKind;

size_t count_states(const kernels::Formula& formula) {
  return std::visit([]<typename Kind>(const Kind& /*kind*/) { return Kind::kStates; }, formula);
}

size_t count_states(const config::OptimizerSettings& settings) {
  return count_states(type_of(settings.kind).update(settings, 1).formula);
}

// Returns a view if the tensor is fp32 and contiguous, and otherwise a copy.
at::Tensor flat_fp32(const at::Tensor& tensor) { return tensor.to(at::kFloat).contiguous().view(-1); }

double norm_of(const at::Tensor& values) {
  const at::Tensor sum = at::zeros({1}, values.options().dtype(at::kDouble));
  add_squares(values, sum);
  return std::sqrt(sum.item<double>());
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
    require(count_states(groups[i].settings) == count_states(groups_[i].settings),
            "the momentum of parameter group ", i,
            " has changed from or to 0, but its state was laid out at the start; use a tiny momentum in "
            "place of 0");
  }
  groups_ = std::move(groups);
}

OptimizerKind Optimizer::kind_for(const layout::TensorSpec& spec) const {
  const OptimizerKind kind = group_of(spec).settings.kind;
  return kind == OptimizerKind::Muon && spec.role != layout::Role::Matrix ? OptimizerKind::AdamW : kind;
}

std::vector<std::string> Optimizer::state_names(const layout::TensorSpec& spec) const {
  if (group_of(spec).foreign) return group_of(spec).foreign_states;
  std::vector<std::string> names = type_of(kind_for(spec)).states;
  const size_t kept = count_states(rule(spec, {}, 1).formula);
  ensure(kept <= names.size(), name_of(kind_for(spec)), " keeps state that has no name");
  names.resize(kept);
  return names;
}

Rule Optimizer::rule(const layout::TensorSpec& spec, const Schedule::Values& now, int64_t step) const {
  const auto& [settings, foreign, foreign_states] = group_of(spec);
  if (foreign) {
    return {{}, [update = foreign, name = spec.name](const Values& values, const at::Tensor& gradient) {
              update(name, values.master, gradient, values.state);
            }};
  }
  config::OptimizerSettings own = settings;
  if (scheduled_) {
    std::tie(own.lr, own.muon_lr, own.beta1, own.beta2) = std::tie(now.lr, now.muon_lr, now.beta1, now.beta2);
  }
  if (own.decay_spares_vectors && spec.role == layout::Role::Vector) own.weight_decay = 0;
  return {type_of(kind_for(spec)).update(own, step)};
}

void Optimizer::update_tensor(int64_t step, const at::Tensor& weight, const at::Tensor& gradient,
                              const std::vector<at::Tensor>& state) const {
  require(weight.is_floating_point() && weight.element_size() <= 4, "cannot update a parameter of type ",
          weight.scalar_type(), "; use float32, bfloat16 or float16");
  require(gradient.layout() == at::kStrided,
          "sparse gradients are not supported; use torch.optim.SparseAdam");
  Values values{.master = flat_fp32(weight)};
  for (const at::Tensor& one : state) {
    require(one.numel() == weight.numel() && one.device() == weight.device(), "a parameter of shape ",
            weight.sizes(), " on ", weight.device(), " has optimizer state of shape ", one.sizes(), " on ",
            one.device(), "; make a new optimizer after changing the model");
    values.state.push_back(one.view(-1));
  }
  const Rule update = rule({}, {}, step);
  const bool yields_direction = update.postprocess == Postprocess::TrustRatio;
  const at::Tensor direction = yields_direction ? flat_fp32(gradient).clone() : flat_fp32(gradient);
  apply_formula(update.formula, 1, {direction, values, values});
  if (yields_direction) {
    const double ratio = trust_ratio({}, norm_of(values.master), norm_of(direction));
    apply_formula(update.descent, static_cast<float>(ratio), {direction, {values.master}, {values.master}});
  }
  if (!values.master.is_alias_of(weight)) weight.copy_(values.master.view_as(weight));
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
  const auto scale = static_cast<float>(std::sqrt(std::max(1.0, aspect)));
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

std::string Optimizer::describe_muon_use(std::span<const layout::TensorSpec> specs) const {
  if (groups_.front().settings.kind != OptimizerKind::Muon) return "";
  const auto tally = [&](OptimizerKind kind) {
    int64_t tensors = 0, elements = 0;
    for (const layout::TensorSpec& spec : specs) {
      if (!spec.trainable || kind_for(spec) != kind) continue;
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
