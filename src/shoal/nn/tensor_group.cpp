#include "shoal/nn/tensor_group.h"

#include "shoal/backend/ops/autograd.h"

namespace shoal::nn {

at::Tensor TensorGroup::sum(const at::Tensor& part, const std::string& what) const {
  const auto add_up = [ranks = ranks_, what](const at::Tensor& values) {
    ranks->all_reduce(values, comm::Reduction::Sum, what);
    return values;
  };
  return ops::attach_backward(
      add_up(part.variable_data().contiguous()), {part},
      [add_up](const at::Tensor& gradient) { return ops::Tensors{add_up(gradient.clone())}; });
}

at::Tensor TensorGroup::gather(const at::Tensor& columns, const layout::Split& split,
                               const std::string& what) const {
  const layout::Range own = split.own().front();
  return sum(at::constant_pad_nd(columns, {own.begin, split.extent - own.end}), what);
}

}  // namespace shoal::nn
