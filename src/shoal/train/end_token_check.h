#pragma once

#include "shoal/data/dataset.h"
#include "shoal/model/model.h"

namespace shoal::train {

// Warns if the run cannot teach the model to stop: the data's end token looks untrained in the output layer,
// and that layer is frozen. Collective.
void check_end_token(const model::Model& model, const data::Dataset& data, comm::Communicator& world);

}  // namespace shoal::train
