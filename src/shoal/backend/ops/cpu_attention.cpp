#include "shoal/backend/ops/cpu_attention.h"

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/kernels/cpu/attention.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

kernels::Attention describe(const CpuAttention& attention) {
  const auto& [queries, keys, values, shape] = attention;
  return {.queries = matrix_of(queries),
          .keys = matrix_of(keys),
          .values = matrix_of(values),
          .offsets = shape.offsets,
          .head_dim = shape.head_dim,
          .window = shape.window.value_or(queries.size(0)),
          .scale = shape.scale,
          .pairs = queries.scalar_type() == at::kBFloat16 ? accelerator::pair_multiplier() : nullptr,
          .dropout = shape.dropout,
          .noise = shape.noise,
          .softcap = shape.softcap};
}

}  // namespace

CpuAttention::Result CpuAttention::forward() const {
  Result result{at::empty_like(queries), at::empty({queries.size(1) / shape.head_dim, queries.size(0)},
                                                   queries.options().dtype(at::kFloat))};
  kernels::attend(describe(*this), matrix_of(result.out), result.logsumexp.data_ptr<float>());
  return result;
}

std::vector<at::Tensor> CpuAttention::backward(const Result& result, const at::Tensor& gradient) const {
  const at::Tensor of_queries = at::empty_like(queries);
  const at::Tensor of_keys = at::zeros_like(queries, at::kFloat);
  const at::Tensor of_values = at::zeros_like(queries, at::kFloat);
  kernels::attend_backward(
      describe(*this), matrix_of(result.out), result.logsumexp.data_ptr<float>(),
      {matrix_of(gradient), matrix_of(of_queries), matrix_of(of_keys), matrix_of(of_values)});
  const auto by_kv_head = [&](const at::Tensor& by_query_head) {
    const at::Tensor groups = by_query_head.unflatten(1, {keys.size(1) / shape.head_dim, -1, shape.head_dim});
    return groups.sum(2).flatten(1).to(keys.scalar_type());
  };
  return {of_queries, by_kv_head(of_keys), by_kv_head(of_values)};
}

}  // namespace shoal::ops
