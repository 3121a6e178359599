#include "shoal/nn/mlp.h"

namespace shoal::nn {

Mlp::Mlp(const Scope& scope, const MlpSpec& spec)
    : spec_(spec),
      up_(scope.table,
          parts_named(scope.prefix + spec.prefix, spec.names.up,
                      std::vector(spec.gated ? 2 : 1, spec.intermediate_size)),
          {scope.hidden_size, spec.bias, spec.transposed}),
      down_(scope.table, {{scope.prefix + spec.prefix + spec.names.down, scope.hidden_size}},
            {spec.intermediate_size, spec.bias, spec.transposed, layout::Use::Down}) {}

at::Tensor Mlp::activations(const at::Tensor& x, const ForwardContext& context) const {
  return spec_.gated ? up_.gated(x, spec_.activation, context)
                     : ops::activate(up_(x, context)[0], spec_.activation);
}

at::Tensor Mlp::forward(const at::Tensor& x, const ForwardContext& context) const {
  return down_(activations(x, context), context)[0];
}

at::Tensor Mlp::forward_for_graph(const at::Tensor& x, const ForwardContext& context) const {
  return down_(activations(x, context), context, /*needs_values=*/false)[0];
}

bool Mlp::describe(Description& description) const {
  using enum tensor_parallel::LayerKind;
  const bool is_fused = spec_.gated && spec_.names.up.size() == 1;
  tensor_parallel::Region region{tensor_parallel::Region::Axis::Features};
  up_.join(region, std::vector(spec_.names.up.size(), is_fused ? FusedGateUp : Up));
  down_.join(region, {Output});
  description.regions.push_back(std::move(region));

  // On the CPU, backward recomputes a gated activation's output instead of saving it.
  const double value = description.value_bytes();
  const double width = down_.inputs().size();
  const double activated = down_.describe(description) && (description.on_gpu || !spec_.gated) ? value : 0;
  if (spec_.gated) {
    description.save((2 * value + activated) * width);
    description.need_scratch(((is_fused ? 4 : 3) * value - activated) * width);
  } else {
    const double input = description.on_gpu ? kFp32Bytes : value;
    description.save((input + activated) * width);
    description.need_scratch((2 * input - activated) * width);
  }
  return up_.describe(description);
}

}  // namespace shoal::nn
