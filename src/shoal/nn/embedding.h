#pragma once

#include <optional>
#include <string>

#include "shoal/backend/ops/head_loss.h"
#include "shoal/nn/parameter_table.h"

namespace shoal::nn {

// A matrix with a row for each id: an embedding, the output head, or both if they are tied. Under tensor
// parallelism each rank may hold only a range of the ids.
class Embedding {
 public:
  // `alias` is the output head's name, if the head is tied to this embedding.
  Embedding(ParameterTable& table, const std::string& name, int64_t ids, int64_t width,
            const std::string& alias = "");

  void add_head_bias(ParameterTable& table, const std::string& name);

  // Looks up [ids, width]. As in PyTorch, the padding id's row gets no gradient from the lookup.
  at::Tensor rows(const at::Tensor& ids, const ForwardContext& context,
                  std::optional<int64_t> padding_id = std::nullopt) const;

  // The model's dtype in this pass, even if the weight is quantized or the rows are returned in fp32.
  DType dtype(const ForwardContext& context) const;

  // Rounds a factor for looked-up rows to that dtype, as Gemma does.
  double round_like(double factor, const ForwardContext& context) const;

  // Returns fp32 [tokens, all ids]. For generation only.
  at::Tensor logits(const at::Tensor& hidden) const;

  // What the head's loss must know of a forward pass.
  struct Pass {
    bool uses_adapter = true;
    ops::ForwardOptions product;
    // The fp32 factors by which LoRA's dropout multiplies the head's input for the wanted tokens, if it does.
    at::Tensor dropout_mask;
  };
  Pass pass(const ForwardContext& context) const;

  // See ops::head_loss. Every tensor-parallel rank gets the full loss, and gradients that sum to the true
  // ones.
  ops::HeadLoss loss(const at::Tensor& hidden, const Pass& pass, const at::Tensor& targets, float softcap,
                     std::optional<float> gradient_scale, const ops::LossOptions& options) const;

  // Whether the loss adds to the gradient of any parameter.
  bool trains() const;

 private:
  const layout::TensorSpec& spec() const { return weight_.spec(); }
  int64_t first_id() const { return spec().split.cuts() ? spec().split.own().front().begin : 0; }
  at::Tensor own_rows(const at::Tensor& indices, const ForwardContext& context,
                      std::optional<int64_t> padding_index) const;

  const ParameterTable& table_;
  const TensorGroup& group_;
  const Weight& weight_;
  const TokenRows* token_rows_ = nullptr;
  const Vector* bias_ = nullptr;
  const Vector* lora_bias_ = nullptr;  // Generation merges the rest of the adapter into the weight.
};

}  // namespace shoal::nn
