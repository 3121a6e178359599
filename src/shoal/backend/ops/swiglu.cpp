#include "shoal/backend/ops/swiglu.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {

namespace {

at::Tensor tuned(const at::Tensor& gate, const at::Tensor& up) {
  const auto forward = [gate, up] {
    at::Tensor out = at::empty_like(gate);
    accelerator::kernels_for(gate)->swiglu(gate.numel(), array_of(gate), array_of(up), array_of(out));
    return out;
  };
  const auto backward = [gate, up](const at::Tensor& gradient) {
    Tensors results = {at::empty_like(gate), at::empty_like(up)};
    accelerator::kernels_for(gate)->swiglu_backward(gate.numel(), array_of(gate), array_of(up),
                                                    array_of(gradient), array_of(results[0]),
                                                    array_of(results[1]));
    return results;
  };
  return attach_backward(forward(), {gate, up}, backward, forward);
}

}  // namespace

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  if (accelerator::kernels_for(gate) != nullptr) return tuned(gate.contiguous(), up.contiguous());
  return (at::silu(gate.to(at::kFloat)) * up.to(at::kFloat)).to(gate.scalar_type());
}

}  // namespace shoal::ops
