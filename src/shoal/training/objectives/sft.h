#pragma once

#include "shoal/io/data/dataset.h"
#include "shoal/training/objectives/policy_model.h"

namespace shoal::objectives {

// Supervised fine-tuning: the next token's cross-entropy, averaged over a step's supervised tokens.
class Sft : public engine::Objective {
 public:
  // The dataset must outlive it. `seed` drives dropout.
  Sft(const PolicyModel& model, const data::Dataset& data, uint64_t seed)
      : model_(model), data_(data), seed_(seed) {}

  engine::MicroBatches prepare(std::span<const int64_t> rows, bool training) override;

 private:
  PolicyModel model_;
  const data::Dataset& data_;
  uint64_t seed_;
};

}  // namespace shoal::objectives
