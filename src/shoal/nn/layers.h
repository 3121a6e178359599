#pragma once

#include <optional>
#include <string>

#include "shoal/nn/linear.h"
#include "shoal/nn/model_config.h"

// The parts of a block. Their widths and head counts follow from the tensors' splits.
namespace shoal::nn {

class Norm {
 public:
  Norm(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t width);
  at::Tensor operator()(const at::Tensor& x, const ForwardContext& context) const;

 private:
  const Vector& weight_;
  const Vector* bias_;  // Makes it a LayerNorm.
  float epsilon_;
};

// A norm that exists only if `wanted`.
std::optional<Norm> norm_if(bool wanted, ParameterTable& table, const std::string& module,
                            const ModelConfig& config, int64_t width);

class Attention {
 public:
  Attention(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t layer);

  // On this rank.
  int64_t num_kv_heads() const { return num_kv_heads_; }

  at::Tensor operator()(const at::Tensor& x, const ForwardContext& context) const;

 private:
  ops::Tensors unfuse(const at::Tensor& fused) const;

  Linear queries_keys_values_;
  std::optional<Norm> query_norm_, key_norm_;
  Linear output_;
  int64_t layer_;
  LayerConfig settings_;
  bool interleaved_;
  int64_t head_dim_;
  layout::Range query_heads_;  // Those of this rank.
  int64_t num_kv_heads_;
  Noise dropout_;
};

class Mlp {
 public:
  Mlp(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t size);

  at::Tensor operator()(const at::Tensor& x, const ForwardContext& context) const;

 private:
  Linear up_, down_;
  std::optional<ops::Activation> activation_;  // None if it is gated.
};

}  // namespace shoal::nn
