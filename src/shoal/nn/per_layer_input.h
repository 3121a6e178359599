#pragma once

#include "shoal/backend/ops/activation.h"
#include "shoal/nn/embedding.h"
#include "shoal/nn/linear.h"
#include "shoal/nn/model_config.h"

// Gemma 4's per-layer embeddings. Each token gets a short vector for every layer, which a sublayer gates and
// adds to the residual stream.
namespace shoal::nn {

// Computes the inputs of all layers at once, from a table and from a projection of the main embedding. The
// table may be half of a model's weights, so tensor parallelism splits it by ids like any embedding.
class PerLayerEmbedding {
 public:
  PerLayerEmbedding(ParameterTable& table, const ModelConfig& config);

  // Returns a [tokens, width] tensor for each layer, to be put in ForwardContext::shared.
  ops::NamedTensors operator()(const at::Tensor& embedded, const ForwardContext& context) const;

  void describe(Description& description) const;

 private:
  const ModelConfig& config_;
  int64_t layers_, width_;
  std::string table_name_;
  Embedding table_;
  Linear projection_;
  Norm norm_;
};

class PerLayerInput;

struct PerLayerInputSpec {
  using Builds = PerLayerInput;

  int64_t width;
  ops::Activation activation;
};

// projection(activation(gate(x)) * this layer's input). The matrices are too small to be worth an all-reduce,
// so every tensor-parallel rank has all of them unless the user's rules say otherwise.
class PerLayerInput final : public Module {
 public:
  PerLayerInput(const Scope& scope, const PerLayerInputSpec& spec);

  at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  PerLayerInputSpec spec_;
  std::string input_name_;
  Linear gate_, projection_;
};

}  // namespace shoal::nn
