#pragma once

#include <variant>

#include "shoal/nn/moe.h"

namespace shoal::nn {

// One layer of the decoder: attention and an MLP or experts, around the residual stream.
class DecoderLayer {
 public:
  DecoderLayer(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t layer);

  int64_t num_kv_heads() const { return attention_.num_kv_heads(); }

  // If `kept` is defined, only those tokens go on from attention.
  at::Tensor operator()(const at::Tensor& input, const ForwardContext& context,
                        const at::Tensor& kept = {}) const;

 private:
  at::Tensor compute(const at::Tensor& input, const ForwardContext& context, const at::Tensor& kept) const;
  at::Tensor add(const at::Tensor& residual, const at::Tensor& branch) const;

  Wiring wiring_;
  double residual_scale_;
  Norm attention_norm_;
  Attention attention_;
  std::optional<Norm> mlp_norm_;
  std::variant<Mlp, MoE> mlp_;
  Noise attention_dropout_, mlp_dropout_, layer_drop_;
};

}  // namespace shoal::nn
