#include "shoal/backend/ops/packed_experts.h"

#include <vector>

#include "shoal/backend/kernels/cpu/packed_products.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/expert_groups.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/parallel.h"

namespace shoal::ops {
namespace {

at::Tensor gate_experts(const at::Tensor& gate_up, const PackedExperts& experts) {
  const Tensors parts = split_gate_up(gate_up, experts.interleaved);
  return gated_activation(parts[0], parts[1], experts.glu);
}

at::Tensor plain_experts(const at::Tensor& x, const PackedExperts& experts, const Routing& routing) {
  const ExpertGroups groups(routing, experts.count());
  const auto multiply = [&](const at::Tensor& rows, std::span<const PackedWeight> weights) {
    if (weights[0].quantized()) {  // One expert at a time, so that only one is ever dequantized.
      Tensors parts = groups.split(rows);
      for (size_t i = 0; i < parts.size(); ++i) parts[i] = linear(parts[i], weights[i]);
      return at::cat(parts);
    }
    Tensors matrices;
    for (const PackedWeight& weight : weights) matrices.push_back(weight.plain());
    return groups.multiply(rows, matrices);
  };
  const auto project = [&](const at::Tensor& rows, std::span<const PackedWeight> weights,
                           const at::Tensor& bias) {
    return bias.defined() ? groups.add_bias(multiply(rows, weights), bias) : multiply(rows, weights);
  };
  const at::Tensor gate_up = project(groups.spread(x), experts.gate_up, experts.gate_up_bias);
  return groups.combine(project(gate_experts(gate_up, experts), experts.down, experts.down_bias));
}

bool suits_decode_kernel(const PackedExperts& experts, const Routing& routing) {
  for (const std::span<const PackedWeight> weights : {experts.gate_up, experts.down}) {
    for (int64_t i = 0; i < experts.count(); ++i) {
      if (!weights[i].quantized() || !weights[i].quantized()->follows(*weights[0].quantized(), i))
        return false;
    }
  }
  return QuantizedRows::suits_decode_kernel(ceil_div(routing.experts.numel(), experts.count()));
}

// The GPU kernel reads the routing itself, so no tokens are sorted and the host never waits for the device.
at::Tensor decoded(const at::Tensor& x, const PackedExperts& experts, const Routing& routing) {
  const auto project = [&](const at::Tensor& rows, const PackedWeight& first, const at::Tensor& bias) {
    const at::Tensor product = first.quantized()->decode(rows, routing.experts);
    return bias.defined() ? product.add_(bias.index_select(0, routing.experts.flatten())) : product;
  };
  const at::Tensor gate_up = project(x, experts.gate_up[0], experts.gate_up_bias);
  const at::Tensor rows = project(gate_experts(gate_up, experts), experts.down[0], experts.down_bias);
  return (rows.unflatten(0, routing.weights.sizes()) * routing.weights.unsqueeze(2)).sum(1);
}

at::Tensor tuned_experts(const at::Tensor& x, const PackedExperts& experts, const Routing& routing) {
  std::vector<kernels::Expert> packed;
  packed.reserve(experts.count());
  for (int64_t i = 0; i < experts.count(); ++i) {
    const auto row = [&](const at::Tensor& bias) {
      return bias.defined() ? bias.const_data_ptr<float>() + i * bias.size(1) : nullptr;
    };
    packed.push_back({experts.gate_up[i].packed().value(), experts.down[i].packed().value(),
                      row(experts.gate_up_bias), row(experts.down_bias), experts.glu, experts.interleaved});
    ensure(packed.back().gate_up.quant_config == packed[0].gate_up.quant_config &&
               packed.back().down.quant_config == packed[0].down.quant_config,
           "the experts are not all quantized alike");
  }
  const kernels::Routes routes{routing.experts.const_data_ptr<int64_t>(),
                               routing.weights.const_data_ptr<float>(), routing.experts.size(1)};
  for (const int64_t expert : std::span(routes.experts, routing.experts.numel())) {
    ensure(expert >= 0 && expert < experts.count(), "there is no expert ", expert, " among ",
           experts.count());
  }
  const at::Tensor rows = with_contiguous_rows(x);
  at::Tensor out = at::empty({x.size(0), experts.down[0].outputs()}, x.options());
  kernels::mix_experts(matrix_of(rows), packed, routes, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor mix_experts(const at::Tensor& x, const PackedExperts& experts, const Routing& routing) {
  ensure(
      experts.count() > 0 && experts.gate_up.size() == experts.down.size() && x.scalar_type() == at::kFloat,
      "a mixture needs experts and fp32 tokens");
  const PackedWeight& down = experts.down[0];
  for (int64_t i = 0; i < experts.count(); ++i) {
    ensure(experts.gate_up[i].inputs() == x.size(1) && experts.gate_up[i].outputs() == 2 * down.inputs() &&
               experts.down[i].inputs() == down.inputs() && experts.down[i].outputs() == down.outputs(),
           "the experts do not all fit tokens of width ", x.size(1));
  }
  const auto fits = [&](const at::Tensor& bias, int64_t outputs) {
    return !bias.defined() || (bias.is_contiguous() && bias.sizes().equals({experts.count(), outputs}));
  };
  ensure(fits(experts.gate_up_bias, 2 * down.inputs()) && fits(experts.down_bias, down.outputs()),
         "the biases do not fit the experts");
  ensure(routing.experts.size(0) == x.size(0) && routing.experts.size(1) > 0 &&
             routing.weights.sizes() == routing.experts.sizes() && routing.experts.is_contiguous() &&
             routing.weights.is_contiguous(),
         "the routing ", routing.experts.sizes(), " does not fit ", x.size(0), " tokens");
  if (down.packed()) return tuned_experts(x, experts, routing);
  return (suits_decode_kernel(experts, routing) ? decoded : plain_experts)(x, experts, routing);
}

}  // namespace shoal::ops
