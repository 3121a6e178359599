#include "shoal/backend/ops/parameter.h"

#include "shoal/backend/ops/autograd.h"

namespace shoal::ops {

void Parameter::bind(const at::Tensor& value, const at::Tensor& gradient) {
  // variable_data() has its own version counter, so autograd does not object when ZeRO refills the buffer.
  if (open_sink_) {
    value_.set_data(value);
  } else {
    value_ = value.variable_data().requires_grad_(trainable());
  }
  gradient_ = gradient;
}

const at::Tensor& Parameter::gradient_sink() {
  if (open_sink_) open_sink_();
  used_ = true;
  return gradient_;
}

at::Tensor Parameter::tracked_fp32() {
  return attach_backward(value_.detach().to(at::kFloat), {value_}, [this](const at::Tensor& gradient) {
    gradient_sink().add_(gradient);
    return Tensors();
  });
}

void Parameter::collect_foreign_gradient() {
  if (value_.grad().defined()) gradient_sink().add_(std::exchange(value_.mutable_grad(), at::Tensor()));
}

}  // namespace shoal::ops
