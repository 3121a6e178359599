#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "shoal/core/json.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/partition.h"
#include "shoal/parallel/tensor_parallel/region.h"

namespace shoal::tensor_parallel {

struct PlanOptions {
  int ranks = 1;
  config::PartitionRules rules;
  std::string model_type;
  Json config;         // The model's config.json, for its base_model_tp_plan.
  bool quiet = false;  // Logs no warnings.
};

// How each layer of a model is split among the tensor-parallel ranks. It needs no weights.
//
// The Column and Row styles only appear together, across one Region. In attention, each rank then has whole
// heads: either some KV heads with all their query heads, or some query heads of one KV head. With any other
// style each rank has one range, and the ranges tile the axis in rank order. No rank's share is empty.
class Plan {
 public:
  // Splits nothing.
  Plan() = default;

  // `tensors` are unsplit, and named as in the model's files. An impossible split is an InputError.
  Plan(std::span<const layout::TensorSpec> tensors, std::span<const Region> regions,
       const PlanOptions& request);

  // Returns the spec of one rank's share, whose `heads` still counts those of the unsplit tensor. A bias or
  // LoRA factor follows its layer, and need not have been among the planned tensors.
  layout::TensorSpec apply(layout::TensorSpec whole, int rank) const;

  // Where the rules came from, as in "transformers' plan for llama". Empty on one rank.
  const std::string& source() const { return source_; }

  // The source, then a line for each kind of layer, without a final newline.
  std::string describe() const;

 private:
  int ranks_ = 1;
  std::string source_;
  // By module name. The shares are ranges of the inputs for the two row styles, and else of the outputs.
  std::map<std::string, layout::Split, std::less<>> layers_;
};

}  // namespace shoal::tensor_parallel
