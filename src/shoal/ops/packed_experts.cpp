#include "shoal/ops/packed_experts.h"

#include <vector>

#include "shoal/kernels/cpu/packed_products.h"
#include "shoal/ops/expert_groups.h"
#include "shoal/ops/raw.h"
#include "shoal/ops/swiglu.h"

namespace shoal::ops {
namespace {

at::Tensor plain(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  Tensors gate_ups, downs;
  for (const PackedExpert& expert : experts) {
    gate_ups.push_back(expert.gate_up.plain());
    downs.push_back(expert.down.plain());
  }
  const ExpertGroups groups(routing, std::ssize(experts));
  const Tensors gate_up = groups.multiply(groups.spread(x), gate_ups).chunk(2, 1);
  return groups.combine(groups.multiply(swiglu(gate_up[0], gate_up[1]), downs));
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
