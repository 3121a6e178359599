#pragma once

#include <map>
#include <optional>
#include <utility>

#include "shoal/nn/parameter_table.h"

namespace shoal::models {

// Reads what a model's adapter does to its base tensors, either as a separate update or merged into the
// values. Whatever it computes is on the host. Each method takes the spec of this rank's shard, or else of
// the whole tensor. With DoRA and a shard, it is collective.
class AdapterReader {
 public:
  // Returns some stored_rows of a parameter, from files or from a model in training.
  using RowReader = nn::RowReader;

  // The table must outlive it.
  AdapterReader(const nn::ParameterTable& table, RowReader read_rows)
      : table_(table), read_rows_(std::move(read_rows)) {}

  // Empty unless LoRA targets the weight. `index` chooses a matrix of a stack.
  std::optional<ops::LoraUpdate> update(const layout::TensorSpec& weight, int64_t index);

  // Whether merging changes the tensor's values.
  bool changes(const layout::TensorSpec& spec) const;

  // Returns some stored_rows with the adapter merged in: in fp32 if they changed, and otherwise as stored.
  at::Tensor merged_rows(const layout::TensorSpec& spec, layout::Range rows);

  // The whole, flat value with which one of a new adapter's tensors starts, if the base model's weights
  // determine it. Otherwise undefined.
  at::Tensor initial_value(const std::string& name);

 private:
  const nn::LoraFactors* factors_of(const layout::TensorSpec& spec) const;
  const nn::TokenRows* token_rows_of(const layout::TensorSpec& spec) const;
  at::Tensor read_all(const ops::Parameter& parameter, const layout::TensorSpec& base);
  ops::LoraUpdate read_factors(const layout::TensorSpec& weight, int64_t index);
  at::Tensor norms(const layout::TensorSpec& weight, const ops::LoraUpdate& update) const;
  void merge_matrix(const layout::TensorSpec& weight, const at::Tensor& values, int64_t first_row);

  const nn::ParameterTable& table_;
  RowReader read_rows_;

  // A weight is read in many chunks, and many experts share their factors, so the latest values are kept.
  std::map<std::string, at::Tensor> tensors_;
  std::pair<std::string, int64_t> updated_matrix_;
  ops::LoraUpdate update_;
};

}  // namespace shoal::models
