#include "shoal/backend/ops/embedding.h"

#include "shoal/backend/ops/autograd.h"

namespace shoal::ops {
namespace {

// A repeated id's rows are added in a fixed order. Each of the two forms has one only on its own device.
void add_rows(const at::Tensor& table, const at::Tensor& ids, const at::Tensor& rows) {
  if (table.is_cpu()) {
    table.index_add_(0, ids, rows);
  } else {
    table.index_put_(c10::List<std::optional<at::Tensor>>({ids}), rows, /*accumulate=*/true);
  }
}

}  // namespace

at::Tensor embedding(const at::Tensor& ids, Parameter& table, std::optional<int64_t> padding_id) {
  const at::Tensor rows = table.value().detach().index_select(0, ids);
  return attach_backward(rows, {table.value()}, [=, &table](const at::Tensor& gradient) {
    const at::Tensor is_padding = (ids == padding_id.value_or(-1)).unsqueeze(1);
    add_rows(table.gradient_sink(), ids, gradient.to(at::kFloat).masked_fill(is_padding, 0));
    return Tensors();
  });
}

}  // namespace shoal::ops
