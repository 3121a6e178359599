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
void write_model_config(const Model& model, const fs::path& folder, DType dtype);

// Copies the tokenizer, the chat templates and the generation settings, as far as `source` has them.
void copy_companions(const fs::path& source, const fs::path& folder);

// Creates the folder if need be. Refuses one that cannot be written, or that is among the `sources` being
// read.
void prepare_destination(const fs::path& folder, const std::vector<fs::path>& sources);

// Whether the folder has a model or an adapter, or a part of one.
bool holds_model_files(const fs::path& folder);

// Removes those files, with their companions, and leaves all others.
void remove_model_files(const fs::path& folder);

}  // namespace shoal::model
