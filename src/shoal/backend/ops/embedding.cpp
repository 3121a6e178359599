#include "shoal/backend/ops/embedding.h"

#include "shoal/backend/ops/autograd.h"

namespace shoal::ops {
namespace {

// The rows of a repeated id must be added in a fixed order. index_add_ is deterministic only on the CPU, and
// index_put_ only on a GPU.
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
