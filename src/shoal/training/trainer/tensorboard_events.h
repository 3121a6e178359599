#pragma once

#include "shoal/training/trainer/log_file.h"

namespace shoal::trainer {

// Starts a new TensorBoard event file in `folder`. TensorBoard joins a folder's files into one run.
LogFile new_event_file(const fs::path& folder);

// Returns the record of one point of a curve, to be added to such a file.
std::string scalar_event(std::string_view tag, double value, int64_t samples);

}  // namespace shoal::trainer
