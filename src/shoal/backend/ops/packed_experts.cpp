#include "shoal/backend/ops/packed_experts.h"

#include <vector>

#include "shoal/backend/kernels/cpu/packed_products.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/expert_groups.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/parallel.h"

namespace shoal::ops {
namespace {

at::Tensor plain_experts(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  const ExpertGroups groups(routing, std::ssize(experts));
  const auto multiply = [&](const at::Tensor& rows, PackedWeight PackedExpert::* weight) {
    if ((experts[0].*weight).quantized()) {  // In turn, so that only one is ever widened.
      Tensors parts = groups.split(rows);
      for (size_t i = 0; i < parts.size(); ++i) parts[i] = linear(parts[i], experts[i].*weight);
      return at::cat(parts);
    }
    Tensors matrices;
    for (const PackedExpert& expert : experts) matrices.push_back((expert.*weight).plain());
    return groups.multiply(rows, matrices);
  };
  const Tensors gate_up = multiply(groups.spread(x), &PackedExpert::gate_up).chunk(2, 1);
  return groups.combine(
      multiply(gated_activation(gate_up[0], gate_up[1], Activation::Silu), &PackedExpert::down));
}

bool suits_decode_kernel(std::span<const PackedExpert> experts, const Routing& routing) {
  const PackedExpert& first = experts[0];
  const auto is_stacked = [&](const PackedWeight& weight, const PackedWeight& base, int64_t index) {
    return weight.quantized() && weight.quantized()->follows(*base.quantized(), index);
  };
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (!is_stacked(experts[i].gate_up, first.gate_up, i) || !is_stacked(experts[i].down, first.down, i)) {
      return false;
    }
  }
  return QuantizedRows::suits_decode_kernel(ceil_div(routing.experts.numel(), std::ssize(experts)));
}

// The kernel reads the routing itself, so nothing is sorted and the host does not wait.
at::Tensor decoded(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  const Tensors gate_up = experts[0].gate_up.quantized()->decode(x, routing.experts).chunk(2, 1);
  const at::Tensor rows = experts[0].down.quantized()->decode(
      gated_activation(gate_up[0], gate_up[1], Activation::Silu), routing.experts);
  return (rows.unflatten(0, routing.weights.sizes()) * routing.weights.unsqueeze(2)).sum(1);
}

at::Tensor tuned_experts(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing) {
  std::vector<kernels::Expert> packed;
  packed.reserve(experts.size());
  for (const PackedExpert& expert : experts) {
    packed.push_back({expert.gate_up.packed().value(), expert.down.packed().value()});
    ensure(packed.back().gate_up.quant_config == packed[0].gate_up.quant_config &&
               packed.back().down.quant_config == packed[0].down.quant_config,
           "the experts are not all quantized alike");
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
  if (down.packed()) return tuned_experts(x, experts, routing);
  return (suits_decode_kernel(experts, routing) ? decoded : plain_experts)(x, experts, routing);
}

}  // namespace shoal::ops
