#include "shoal/backend/ops/markers.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shoal/backend/accelerator/device.h"

namespace shoal::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The token is on the device so that markers run on the same autograd thread as the device's other nodes.
at::Tensor make_token() { return at::empty({0}, accelerator::options(DType::Fp32)); }

struct Callback : torch::CustomClassHolder {
  std::function<void()> run;
};

struct ShoalMarker : torch::autograd::Function<ShoalMarker> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*token*/,
                            const c10::intrusive_ptr<Callback>& callback) {
    context->saved_data["callback"] = at::IValue::make_capsule(callback);
    return make_token();
  }

  static variable_list backward(AutogradContext* context, const variable_list& /*gradients*/) {
    const at::NoGradGuard no_graph;
    static_cast<Callback&>(*context->saved_data["callback"].toCapsule()).run();
    return {make_token(), at::Tensor()};
  }
};

struct ShoalTie : torch::autograd::Function<ShoalTie> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor, const at::Tensor& /*token*/) {
    context->set_materialize_grads(false);
    return tensor.detach();
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {gradients[0], make_token()};
  }
};

}  // namespace

at::Tensor mark(const at::Tensor& token, std::function<void()> on_backward) {
  const at::AutoGradMode with_graph(true);
  const auto callback = c10::make_intrusive<Callback>();
  callback->run = std::move(on_backward);
  return ShoalMarker::apply(token.defined() ? token : make_token().requires_grad_(), callback);
}

at::Tensor tie(const at::Tensor& tensor, const at::Tensor& token) { return ShoalTie::apply(tensor, token); }

uint64_t nodes_made() { return at::sequence_number::peek(); }

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

}  // namespace shoal::ops
