#include "shoal/training/optim/lone_update.h"

#include "shoal/core/error.h"
#include "shoal/training/optim/elementwise.h"

namespace shoal::optim {
namespace {

// Returns a view if the tensor is fp32 and contiguous, and otherwise a copy.
at::Tensor flat_fp32(const at::Tensor& tensor) { return tensor.to(at::kFloat).contiguous().view(-1); }

double norm_of(const at::Tensor& values) {
  const at::Tensor sum = at::zeros({1}, values.options().dtype(at::kDouble));
  add_squares(values, sum);
  return std::sqrt(sum.item<double>());
}

}  // namespace

void update_alone(const Optimizer& optimizer, const Rule& rule, const at::Tensor& weight,
                  const at::Tensor& gradient, const std::vector<at::Tensor>& state) {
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
  const bool yields_direction = rule.postprocess == Postprocess::TrustRatio;
  const at::Tensor direction = yields_direction ? flat_fp32(gradient).clone() : flat_fp32(gradient);
  apply_formula(rule.formula, 1, {direction, values, values});
  if (yields_direction) {
    const double ratio = optimizer.trust_ratio({}, norm_of(values.master), norm_of(direction));
    apply_formula(rule.descent, static_cast<float>(ratio), {direction, {values.master}, {values.master}});
  }
  if (!values.master.is_alias_of(weight)) weight.copy_(values.master.view_as(weight));
}

}  // namespace shoal::optim
