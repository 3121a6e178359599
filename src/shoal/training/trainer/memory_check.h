#pragma once

#include "shoal/models/metadata.h"
#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

// Refuses a run that cannot fit in the memory and swap space that are free now, and suggests a config that
// would. A run that may not fit gets a warning. It is collective, and the host with the least free space
// decides.
void check_memory(const TrainOptions& options, const config::TrainSettings& settings,
                  const models::ModelMetadata& model, const data::Dataset& data, comm::Communicator& world);

}  // namespace shoal::trainer
