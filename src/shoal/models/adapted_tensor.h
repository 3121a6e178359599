#pragma once

#include <optional>

#include "shoal/models/model.h"

namespace shoal::models {

// This rank's share of one of the base model's tensors, with all that the adapter does to it.
class AdaptedTensor {
 public:
  // Both must outlive it.
  AdaptedTensor(const Model& model, const layout::TensorSpec& spec);

  const layout::TensorSpec& spec() const { return spec_; }

  // Of a weight that LoRA targets. An embedding counts as a transposed linear layer over one-hot inputs.
  const std::optional<nn::LoraUpdate>& update() const { return update_; }

  // Whether merging changes the values that Model::read gives.
  bool needs_merging() const {
    return update_ || added_bias_.defined() || !token_ids_.empty() || model_.expert_lora(spec_) != nullptr;
  }

  // Some of its stored_rows, with the adapter merged in: in fp32 if it needs that, and otherwise as stored.
  at::Tensor merged_rows(layout::Range rows) const;

 private:
  at::Tensor read_full(const char* suffix) const;
  void read_update(const char* down, const char* up);
  void add_product(const at::Tensor& values, layout::Range rows) const;
  at::Tensor dora_gains() const;
  void keep_local_shard();

  const Model& model_;
  const layout::TensorSpec& spec_;
  std::string module_;
  bool transposed_;  // It is stored as [inputs, outputs].
  std::optional<nn::LoraUpdate> update_;
  at::Tensor added_bias_;
  std::vector<int64_t> token_ids_;  // The rows of the whole table that `token_rows_` replace.
  at::Tensor token_rows_;
};

}  // namespace shoal::models
