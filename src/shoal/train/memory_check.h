#pragma once

#include "shoal/model/outline.h"
#include "shoal/train/options.h"

namespace shoal::train {

// Refuses a run that cannot fit in the memory and swap space that are free now, and names one that would. It
// warns of one that may not. Collective: the host with the least room decides for all.
void check_memory(const TrainOptions& options, const config::TrainSettings& settings,
                  const model::Outline& model, const data::Dataset& data, comm::Communicator& world);

}  // namespace shoal::train
