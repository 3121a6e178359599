#pragma once

#include "shoal/models/metadata.h"
#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

// Opens the data files and checks every row with the run's tokenizer and template. It is collective, and the
// ranks share the work.
data::Dataset read_rows(const std::vector<fs::path>& files, std::optional<double> eval_split,
                        const TrainOptions& options, const models::ModelMetadata& model,
                        comm::Communicator& world);

}  // namespace shoal::trainer
