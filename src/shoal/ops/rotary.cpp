#include "shoal/ops/rotary.h"

#include "shoal/kernels/cpu/rotary.h"
#include "shoal/ops/autograd.h"
#include "shoal/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, const Rotation& rotation) {
  const Tensors halves = x.to(at::kFloat).unflatten(1, {-1, 2, rotation.cos.size(1)}).unbind(2);
  const at::Tensor cos = rotation.cos.unsqueeze(1);
  const at::Tensor sin = rotation.sin.unsqueeze(1);
  const at::Tensor turned =
      at::stack({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, 2);
  return turned.flatten(1).to(x.scalar_type());
}

at::Tensor run_kernel(const at::Tensor& x, const Rotation& rotation, bool reverse) {
  at::Tensor out = at::empty_like(x);
  kernels::rotate(matrix_of(x), matrix_of(rotation.cos), matrix_of(rotation.sin), reverse, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor rotate(const at::Tensor& x, const Rotation& rotation) {
  if (!accelerator::has_cpu_kernels(x)) return plain(x, rotation);
  return attach_backward(
      run_kernel(x.contiguous(), rotation, false), {x},
      [rotation](const at::Tensor& gradient) { return Tensors{run_kernel(gradient, rotation, true)}; });
}

}  // namespace shoal::ops
