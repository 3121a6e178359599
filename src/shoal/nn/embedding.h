#pragma once

#include <optional>
#include <string>

#include "shoal/backend/ops/head_loss.h"
#include "shoal/nn/packing.h"
#include "shoal/nn/parameter_table.h"

namespace shoal::nn {

// A matrix with a row for each id: an embedding, the output head, or both at once. Under tensor parallelism
// each rank may hold a range of the ids.
class Embedding {
 public:
  // `alias` is the head's name, where an embedding is that too.
  Embedding(ParameterTable& table, const std::string& name, int64_t ids, int64_t width,
            const std::string& alias = "");

  void add_head_bias(ParameterTable& table, const std::string& name);
  void pack(const Packing& packing);

  // As in PyTorch, the padding id's row gets no gradient from here.
  at::Tensor rows(const at::Tensor& ids, std::optional<int64_t> padding_id = std::nullopt) const;

  // fp32 [tokens, all ids]. Only once packed.
  at::Tensor logits(const at::Tensor& hidden) const;

  // See ops::head_loss. The sum is whole on every rank, and the gradients are in parts.
  ops::HeadLoss loss(const at::Tensor& hidden, const at::Tensor& targets,
                     std::optional<float> gradient_scale) const;

 private:
  const layout::TensorSpec& spec() const { return weight_.spec(); }

  const TensorGroup& group_;
  ops::Parameter& weight_;
  ops::Parameter* bias_ = nullptr;
  std::optional<ops::PackedWeight> packed_;
};

}  // namespace shoal::nn
