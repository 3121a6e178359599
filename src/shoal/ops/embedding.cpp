#include "shoal/ops/embedding.h"

#include "shoal/ops/autograd.h"

namespace shoal::ops {

at::Tensor embedding(const at::Tensor& ids, Parameter& table, std::optional<int64_t> padding_id) {
  const at::Tensor rows = table.value().detach().index_select(0, ids);
  return attach_backward(rows, {table.value()}, [=, &table](const at::Tensor& gradient) {
    const at::Tensor is_padding = (ids == padding_id.value_or(-1)).unsqueeze(1);
    table.gradient_sink().index_add_(0, ids, gradient.to(at::kFloat).masked_fill(is_padding, 0));
    return Tensors();
  });
}

}  // namespace shoal::ops
