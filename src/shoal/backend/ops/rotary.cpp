#include "shoal/backend/ops/rotary.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, const Rotation& rotation) {
  const int64_t pairs = rotation.cos.size(1);
  const Tensors parts = x.to(at::kFloat)
                            .unflatten(1, {-1, rotation.head_dim})
                            .split_with_sizes({pairs, pairs, rotation.head_dim - 2 * pairs}, 2);
  const at::Tensor cos = rotation.cos.unsqueeze(1);
  const at::Tensor sin = rotation.sin.unsqueeze(1);
  const at::Tensor rotated =
      at::cat({parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[2]}, 2);
  return rotated.flatten(1).to(x.scalar_type());
}

at::Tensor run_kernel(const at::Tensor& x, const Rotation& rotation, bool reverse) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  accelerator::kernels_for(x)->rotate(matrix_of(x), matrix_of(rotation.cos), matrix_of(rotation.sin),
                                      rotation.head_dim, reverse, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor rotate(const at::Tensor& x, const Rotation& rotation) {
  if (accelerator::kernels_for(x) == nullptr) return plain(x, rotation);
  return attach_backward(
      run_kernel(with_contiguous_rows(x), rotation, false), {x},
      [rotation](const at::Tensor& gradient) { return Tensors{run_kernel(gradient, rotation, true)}; });
}

}  // namespace shoal::ops
