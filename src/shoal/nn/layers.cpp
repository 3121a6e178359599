#include "shoal/nn/layers.h"

#include "shoal/backend/ops/attention.h"
#include "shoal/backend/ops/layer_norm.h"
#include "shoal/backend/ops/rms_norm.h"
#include "shoal/core/parallel.h"

namespace shoal::nn {
namespace {

using layout::Fill;
using layout::Role;

std::vector<Linear::Part> attention_inputs(const std::string& module, const ModelConfig& config) {
  const int64_t key_width = config.num_kv_heads * config.head_dim;
  std::vector<Linear::Part> parts = parts_named(module, config.names.queries_keys_values,
                                                {config.num_heads * config.head_dim, key_width, key_width});
  for (Linear::Part& part : parts) part.heads = part.outputs / config.head_dim;
  return parts;
}

}  // namespace

Norm::Norm(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t width)
    : weight_(table.add_vector({module + ".weight", {width}, Role::Vector, Fill::Ones})),
      bias_(config.structure.layer_norms
                ? &table.add_vector({module + ".bias", {width}, Role::Vector, Fill::Zeros})
                : nullptr),
      epsilon_(config.norm_epsilon) {}

at::Tensor Norm::operator()(const at::Tensor& x, const ForwardContext& context) const {
  return bias_ == nullptr ? ops::rms_norm(x, weight_.get(context), epsilon_)
                          : ops::layer_norm(x, weight_.get(context), bias_->get(context), epsilon_);
}

std::optional<Norm> norm_if(bool wanted, ParameterTable& table, const std::string& module,
                            const ModelConfig& config, int64_t width) {
  if (!wanted) return std::nullopt;
  return Norm(table, module, config, width);
}

Attention::Attention(ParameterTable& table, const std::string& module, const ModelConfig& config,
                     int64_t layer)
    : queries_keys_values_(
          table, attention_inputs(module, config),
          {config.hidden_size, config.qkv_bias, config.structure.transposed, layout::Use::QueryKeyValue}),
      query_norm_(
          norm_if(config.head_norms, table, module + config.names.query_norm, config, config.head_dim)),
      key_norm_(norm_if(config.head_norms, table, module + config.names.key_norm, config, config.head_dim)),
      output_(table, {{module + config.names.attention_output, config.hidden_size}},
              {config.num_heads * config.head_dim, config.output_bias, config.structure.transposed}),
      layer_(layer),
      settings_(config.layers[layer]),
      interleaved_(config.structure.interleaved_qkv),
      head_dim_(config.head_dim),
      query_heads_{output_.inputs().begin / head_dim_, output_.inputs().end / head_dim_},
      num_kv_heads_(ceil_div(query_heads_.size(), config.num_heads / config.num_kv_heads)),
      dropout_{module + "weights", config.noise.attention_weights} {}

at::Tensor Attention::operator()(const at::Tensor& x, const ForwardContext& context) const {
  ops::Tensors projected = queries_keys_values_(x, context);
  if (projected.size() == 1) projected = unfuse(projected[0]);
  const auto place = [&](const at::Tensor& heads, const std::optional<Norm>& norm) {
    const at::Tensor normed = norm ? (*norm)(heads, context) : heads;
    return context.rotation ? ops::rotate(normed, *context.rotation) : normed;
  };
  const at::Tensor queries = place(projected[0], query_norm_);
  const at::Tensor keys = place(projected[1], key_norm_);
  const at::Tensor key_bias = context.key_bias.defined()
                                  ? context.key_bias.narrow(0, query_heads_.begin, query_heads_.size())
                                  : at::Tensor();
  if (const AttentionMetadata* attention_metadata = context.attention_metadata) {
    return output_(ops::paged_attention(queries, keys, projected[2], attention_metadata->cache,
                                        {layer_, attention_metadata->chunks, settings_.attention_scale,
                                         settings_.window, key_bias, attention_metadata->on_device}),
                   context)[0];
  }
  ops::AttentionShape shape{context.offsets, head_dim_, settings_.attention_scale, settings_.window,
                            key_bias};
  if (dropout_.is_active(context)) {
    shape.dropout = dropout_.rate;
    for (const RandomKey& key : dropout_.keys(context)) {
      for (int64_t head = query_heads_.begin; head < query_heads_.end; ++head)
        shape.noise.push_back(key.with(head));
    }
  }
  return output_(ops::attention(queries, keys, projected[2], shape), context)[0];
}

ops::Tensors Attention::unfuse(const at::Tensor& fused) const {
  const int64_t groups = interleaved_ ? num_kv_heads_ : 1;
  const int64_t key_width = num_kv_heads_ / groups * head_dim_;
  ops::Tensors parts =
      fused.unflatten(1, {groups, -1})
          .split_with_sizes({query_heads_.size() / groups * head_dim_, key_width, key_width}, 2);
  for (at::Tensor& part : parts) part = groups == 1 ? part.squeeze(1) : part.contiguous().flatten(1);
  return parts;
}

Mlp::Mlp(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t size)
    : up_(table,
          parts_named(module, config.names.mlp.up, std::vector(config.structure.gated_mlp ? 2 : 1, size)),
          {config.hidden_size, config.mlp_bias, config.structure.transposed}),
      down_(table, {{module + config.names.mlp.down, config.hidden_size}},
            {size, config.mlp_bias, config.structure.transposed, layout::Use::Down}),
      activation_(config.structure.gated_mlp ? std::nullopt : std::optional(config.activation)) {}

at::Tensor Mlp::operator()(const at::Tensor& x, const ForwardContext& context) const {
  return down_(activation_ ? ops::activate(up_(x, context)[0], *activation_) : up_.gated(x, context),
               context)[0];
}

}  // namespace shoal::nn
