#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "shoal/core/json.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/partition.h"

namespace shoal::tensor_parallel {

// What the shapes of the attention matrices do not tell.
struct Geometry {
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  // A fused matrix holds, for each key head, its query heads, K and V, rather than all Q, then K, then V.
  bool interleaved_qkv = false;
};

struct PlanOptions {
  int ranks = 1;
  config::PartitionRules rules;
  std::string model_type;
  Json config;  // The model's config.json, for its base_model_tp_plan.
  Geometry geometry;
  bool quiet = false;  // Logs no warnings.
};

// How each layer of a model is cut among the tensor-parallel ranks, worked out from names and shapes alone.
//
// Every plan can be computed. Column and Row come only together, for a whole attention block, MLP or expert,
// and then each rank has whole heads: either whole key heads with all their query heads, or some query heads
// of one key head. Any other style has one range a rank, and the ranges tile the axis in rank order. No share
// is empty.
class Plan {
 public:
  // Splits nothing.
  Plan() = default;

  // `tensors` are whole and named as in the model's files. An impossible split is an InputError.
  Plan(std::span<const layout::TensorSpec> tensors, const PlanOptions& request);

  // The spec of one rank's share. `heads` still counts those of the whole tensor. A bias or LoRA factor
  // follows its layer, and need not have been among the tensors.
  layout::TensorSpec apply(layout::TensorSpec whole, int rank) const;

  // Where the rules came from, as in "transformers' plan for llama". Empty on one rank.
  const std::string& source() const { return source_; }

  // The source, then a line for each kind of layer, without a final newline.
  std::string describe() const;

 private:
  int ranks_ = 1;
  std::string source_;
  // By module name, the layers that have a matrix. Shares are of a row style's inputs, or else of the
  // outputs.
  std::map<std::string, layout::Split, std::less<>> layers_;
};

}  // namespace shoal::tensor_parallel
