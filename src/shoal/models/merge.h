#pragma once

#include <functional>

#include "shoal/models/pretrained_model.h"

// The weights of an exported model, with any adapter merged in.
namespace shoal::models {

// An adapter is merged in fp32 unless the user asks for another dtype, because its change to a weight is
// often smaller than the last bit of a 16-bit value.
DType export_dtype(const PretrainedModel& source, std::optional<DType> asked);

// The size of the weights that write_merged_weights writes.
int64_t merged_bytes(const PretrainedModel& source, DType dtype);

// Works in chunks, so its memory does not grow with the model. With an adapter, it logs the error that
// rounding to 16 bits causes.
void write_merged_weights(const PretrainedModel& source, const fs::path& folder, DType dtype,
                          int64_t max_file_bytes, const hub::Metadata& metadata,
                          const std::function<void()>& throw_if_stopped);

}  // namespace shoal::models
