#include "shoal/nn/decoder_layer.h"

namespace shoal::nn {
namespace {

std::variant<Mlp, MoE> make_mlp(ParameterTable& table, const std::string& module, const ModelConfig& config,
                                int64_t layer) {
  if (config.layers[layer].sparse) return MoE(table, module, config, layer);
  return Mlp(table, module + config.names.mlp_module, config, config.mlp_size);
}

}  // namespace

DecoderLayer::DecoderLayer(ParameterTable& table, const std::string& module, const ModelConfig& config,
                           int64_t layer)
    : wiring_(config.structure.wiring),
      residual_scale_(config.residual_scale),
      attention_norm_(table, module + config.names.attention_norm, config, config.hidden_size),
      attention_(table, module + config.names.attention, config, layer),
      mlp_norm_(norm_if(wiring_ != Wiring::ParallelSharedNorm, table, module + config.names.mlp_norm, config,
                        config.hidden_size)),
      mlp_(make_mlp(table, module, config, layer)),
      attention_dropout_{module + "attention_output", config.noise.attention_output},
      mlp_dropout_{config.noise.outputs_share_mask ? attention_dropout_.name : module + "mlp_output",
                   config.noise.mlp_output},
      layer_drop_{module + "layer_drop", config.noise.layer_drop} {}

at::Tensor DecoderLayer::operator()(const at::Tensor& input, const ForwardContext& context,
                                    const at::Tensor& kept) const {
  return layer_drop_.layer_drop(input, compute(input, context, kept), context);
}

at::Tensor DecoderLayer::compute(const at::Tensor& input, const ForwardContext& context,
                                 const at::Tensor& kept) const {
  const auto keep = [&](const at::Tensor& x) { return kept.defined() ? x.index_select(0, kept) : x; };
  const auto feed_forward = [&](const at::Tensor& x) {
    return mlp_dropout_.dropout(std::visit([&](const auto& mlp) { return mlp(x, context); }, mlp_), context);
  };
  const at::Tensor attention_input = wiring_ == Wiring::NormAfter ? input : attention_norm_(input, context);
  const at::Tensor hidden =
      keep(add(input, attention_dropout_.dropout(attention_(attention_input, context), context)));
  switch (wiring_) {
    case Wiring::NormBefore:
      return add(hidden, feed_forward((*mlp_norm_)(hidden, context)));
    case Wiring::NormAfter: {
      const at::Tensor normed = attention_norm_(hidden, context);
      return (*mlp_norm_)(add(normed, feed_forward(normed)), context);
    }
    case Wiring::Parallel:
      return add(hidden, feed_forward((*mlp_norm_)(keep(input), context)));
    case Wiring::ParallelSharedNorm:
      return add(hidden, feed_forward(keep(attention_input)));
  }
  fail("unknown wiring");
}

// Not one fused step, which ATen rounds differently at the end of a row of vectors.
at::Tensor DecoderLayer::add(const at::Tensor& residual, const at::Tensor& branch) const {
  return residual + (residual_scale_ == 1 ? branch : branch * residual_scale_);
}

}  // namespace shoal::nn
