#pragma once

#include "shoal/checkpoint/sharded_writer.h"
#include "shoal/model/model.h"

// The parts of a Hugging Face model folder, or with LoRA a PEFT adapter folder.
namespace shoal::model {

inline constexpr int64_t kMaxWeightFileBytes = 5'000'000'000;

// The model's tensors, or only the adapter's. `field` is the weights, or the masters of those that have one.
checkpoint::TensorSet weight_tensors(const Model& model, const zero::ShardedModel& sharded,
                                     zero::Field field);

// config.json, which names `dtype`.
void write_model_config(const ModelConfig& model, const fs::path& folder, DType dtype);

}  // namespace shoal::model
