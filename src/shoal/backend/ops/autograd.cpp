#include "shoal/backend/ops/autograd.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shoal/core/error.h"

namespace shoal::ops {
namespace {

struct Closure : torch::CustomClassHolder {
  Backward backward;
  Recipe recompute;
  size_t input_count = 0;
};

Closure& closure_in(torch::autograd::AutogradContext& context) {
  return static_cast<Closure&>(*context.saved_data["closure"].toCapsule());
}

// These are wrapped in a struct so that autograd does not mistake the outputs for more inputs.
struct Step {
  const Tensors& outputs;
  Backward& backward;
};

struct ShoalOperation : torch::autograd::Function<ShoalOperation> {
  static Tensors forward(torch::autograd::AutogradContext* context, const Step& step, at::TensorList inputs) {
    auto closure = c10::make_intrusive<Closure>();
    closure->backward = std::move(step.backward);
    closure->input_count = inputs.size();
    context->saved_data["closure"] = at::IValue::make_capsule(std::move(closure));
    Tensors aliases;
    for (const at::Tensor& output : step.outputs) aliases.push_back(output.variable_data());
    return aliases;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& output_gradients) {
    Closure& closure = closure_in(*context);
    ensure(closure.backward != nullptr, "backward ran twice through one forward pass");
    closure.recompute = nullptr;
    Tensors gradients = std::exchange(closure.backward, nullptr)(output_gradients);
    gradients.resize(closure.input_count);
    gradients.insert(gradients.begin(), at::Tensor());  // The argument `step` has no gradient.
    return gradients;
  }
};

// Returns null unless x is the direct result of attach_backward.
Closure* producer_of(const at::Tensor& x) {
  auto* node = dynamic_cast<torch::autograd::CppNode<ShoalOperation>*>(x.grad_fn().get());
  return node == nullptr ? nullptr : &closure_in(node->ctx_);
}

Tensors values_of(const NamedTensors& named) {
  Tensors values;
  for (const auto& [name, value] : named) values.push_back(value);
  return values;
}

}  // namespace

Tensors attach_backward(const Tensors& outputs, const Tensors& inputs, Backward backward) {
  if (!at::GradMode::is_enabled()) return outputs;
  return ShoalOperation::apply(Step{outputs, backward}, at::TensorList(inputs));
}

at::Tensor attach_backward(const at::Tensor& output, const Tensors& inputs,
                           std::function<Tensors(const at::Tensor&)> backward, Recipe recompute) {
  auto of_first = [backward = std::move(backward)](const Tensors& gradients) {
    return backward(gradients[0].contiguous());
  };
  at::Tensor attached = attach_backward(Tensors{output}, inputs, std::move(of_first))[0];
  if (Closure* closure = producer_of(attached)) closure->recompute = std::move(recompute);
  return attached;
}

Recipe keep_for_backward(const at::Tensor& x) {
  // A GPU's products are so fast that recomputing even a norm takes a noticeable share of the time.
  const Closure* closure = x.is_cpu() ? producer_of(x) : nullptr;
  if (closure != nullptr && closure->recompute) return closure->recompute;
  return [x] { return x; };
}

at::Tensor make_anchor() { return at::empty({0}).requires_grad_(); }

void run_backward(const Tensors& outputs, const Tensors& gradients) {
  Tensors roots, seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(gradients[i]);
  }
  if (roots.empty()) return;
  // Autograd's thread for each device would run host and GPU nodes in no fixed order, and ranks could then
  // issue their collectives in different orders.
  const c10::AutogradState before = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(before); });
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  torch::autograd::backward(roots, seeds);
}

NamedTensors recompute_in_backward(const Block& block, const NamedTensors& inputs, bool trains,
                                   const Block& again) {
  NamedTensors outputs;
  {
    const at::NoGradGuard no_graph;
    outputs = block(inputs);
  }
  const auto backward = [rerun = again ? again : block, inputs](const Tensors& output_gradients) {
    const at::AutoGradMode with_graph(true);
    NamedTensors leaves;
    for (const auto& [name, input] : inputs)
      leaves[name] = input.detach().requires_grad_(input.requires_grad());
    run_backward(values_of(rerun(leaves)), output_gradients);
    Tensors gradients;
    for (const auto& [name, leaf] : leaves) gradients.push_back(leaf.grad());
    return gradients;
  };
  Tensors sources = values_of(inputs);
  if (trains) sources.push_back(make_anchor());
  const Tensors attached = attach_backward(values_of(outputs), sources, backward);
  for (size_t i = 0; auto& [name, output] : outputs) output = attached[i++];
  return outputs;
}

}  // namespace shoal::ops
