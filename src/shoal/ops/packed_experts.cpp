#include "shoal/ops/packed_experts.h"

#include <vector>

#include "shoal/kernels/cpu/packed_products.h"
#include "shoal/ops/raw.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  const int64_t per_token = routing.experts.size(1);
  const int64_t outputs = experts[0].down.outputs();
  const at::Tensor results = at::empty({routing.experts.numel(), outputs}, x.options());
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    const at::Tensor routes = routing.experts.flatten().eq(i).nonzero().squeeze(1);
    if (routes.numel() == 0) continue;
    const at::Tensor rows = x.index_select(0, routes.floor_divide(per_token));
    results.index_copy_(0, routes, linear(gated_linear(rows, experts[i].gate_up), experts[i].down));
  }
  return (results.view({x.size(0), per_token, outputs}) * routing.weights.unsqueeze(2)).sum(1);
}

at::Tensor tuned(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  std::vector<kernels::Expert> packed;
  packed.reserve(experts.size());
  for (const PackedExpert& expert : experts) {
    packed.push_back({expert.gate_up.packed().value(), expert.down.packed().value()});
  }
  const kernels::Routes routes{routing.experts.const_data_ptr<int64_t>(),
                               routing.weights.const_data_ptr<float>(), routing.experts.size(1)};
  for (const int64_t expert : std::span(routes.experts, routing.experts.numel())) {
    ensure(expert >= 0 && expert < std::ssize(experts), "there is no expert ", expert, " among ",
           experts.size());
  }
  const at::Tensor rows = with_contiguous_rows(x);
  at::Tensor out = at::empty({x.size(0), experts[0].down.outputs()}, x.options());
  kernels::mix_experts(matrix_of(rows), packed, routes, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor mix_experts(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  ensure(!experts.empty() && x.scalar_type() == at::kFloat, "a mixture needs experts and fp32 tokens");
  const PackedWeight& down = experts[0].down;
  for (const PackedExpert& expert : experts) {
    ensure(expert.gate_up.inputs() == x.size(1) && expert.gate_up.outputs() == 2 * down.inputs() &&
               expert.down.inputs() == down.inputs() && expert.down.outputs() == down.outputs(),
           "the experts do not all fit tokens of width ", x.size(1));
  }
  ensure(routing.experts.size(0) == x.size(0) && routing.experts.size(1) > 0 &&
             routing.weights.sizes() == routing.experts.sizes() && routing.experts.is_contiguous() &&
             routing.weights.is_contiguous(),
         "the routing ", routing.experts.sizes(), " does not fit ", x.size(0), " tokens");
  return (down.packed() ? tuned : plain)(x, experts, routing);
}

}  // namespace shoal::ops
