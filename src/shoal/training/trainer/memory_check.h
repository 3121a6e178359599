#pragma once

#include "shoal/models/outline.h"
#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

// Refuses a run that cannot fit in the memory and swap space that are free now, and names one that would. It
// warns of one that may not. Collective: the host with the least room decides for all.
void check_memory(const TrainOptions& options, const config::TrainSettings& settings,
                  const models::Outline& model, const data::Dataset& data, comm::Communicator& world);

}  // namespace shoal::trainer
