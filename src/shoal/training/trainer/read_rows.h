#pragma once

#include "shoal/models/outline.h"
#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

// Checks the files' rows with the run's tokenizer and template. Collective: the ranks share the work.
data::Dataset read_rows(const std::vector<fs::path>& files, std::optional<double> eval_split,
                        const TrainOptions& options, const models::Outline& model, comm::Communicator& world);

}  // namespace shoal::trainer
