#pragma once

#include <variant>

#include "shoal/nn/experts.h"

namespace shoal::nn {

// One layer of the decoder: attention and an MLP or experts, around the residual stream.
class Block {
 public:
  Block(ParameterTable& table, const std::string& module, const ModelConfig& config, int64_t layer);

  void pack(const Packing& packing);
  int64_t key_heads() const { return attention_.key_heads(); }

  // If `kept` is defined, only those tokens go on from attention.
  at::Tensor operator()(const at::Tensor& input, const Sequences& sequences,
                        const at::Tensor& kept = {}) const;

 private:
  at::Tensor compute(const at::Tensor& input, const Sequences& sequences, const at::Tensor& kept) const;
  at::Tensor add(const at::Tensor& residual, const at::Tensor& branch) const;

  Wiring wiring_;
  double residual_scale_;
  Norm attention_norm_;
  Attention attention_;
  std::optional<Norm> mlp_norm_;
  std::variant<Mlp, Experts> mlp_;
  Noise attention_dropout_, mlp_dropout_, layer_drop_;
};

}  // namespace shoal::nn
