#pragma once

#include <optional>

#include "shoal/models/model.h"

namespace shoal::models {

// Reads what a model's adapter does to this rank's shard of one base tensor, either as a separate update or
// merged into the values.
class AdaptedTensor {
 public:
  // Both must outlive it.
  AdaptedTensor(const Model& model, const layout::TensorSpec& spec);

  const layout::TensorSpec& spec() const { return spec_; }

  // Empty unless LoRA targets the weight. An embedding counts as a transposed linear layer on one-hot inputs.
  const std::optional<nn::LoraUpdate>& update() const { return update_; }

  // Whether merging changes the values that Model::read gives.
  bool needs_merging() const {
    return update_ || added_bias_.defined() || !token_ids_.empty() || model_.expert_lora(spec_) != nullptr;
  }

  // Returns some stored_rows with the adapter merged in: in fp32 if they changed, and otherwise as stored.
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
  std::vector<int64_t> token_ids_;  // The token ids whose rows `token_rows_` replaces.
  at::Tensor token_rows_;
};

}  // namespace shoal::models
