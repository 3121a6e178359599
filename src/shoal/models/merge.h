#pragma once

#include <functional>

#include "shoal/models/pretrained_model.h"

// The weights of an exported model, with any adapter merged in.
namespace shoal::models {

// Unless the user asks for another, an adapter is merged in fp32: its change to a weight is often smaller
// than the last bit of 16.
DType export_dtype(const PretrainedModel& source, std::optional<DType> asked);

// The size of the weights that write_merged_weights writes.
int64_t merged_bytes(const PretrainedModel& source, DType dtype);

// Streams, so its memory does not grow with the model. With an adapter, it logs what 16 bits cost.
void write_merged_weights(const PretrainedModel& source, const fs::path& folder, DType dtype,
                          int64_t max_file_bytes, const hub::Metadata& metadata,
                          const std::function<void()>& throw_if_stopped);

}  // namespace shoal::models
