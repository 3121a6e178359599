#pragma once

#include "shoal/io/data/dataset.h"
#include "shoal/models/model.h"

namespace shoal::trainer {

// Rejects a run that cannot teach the model to stop, because replies have no end token, or one that looks
// untrained in a frozen output layer. Pretokenized rows get only a warning, since their last id need not be
// an end token. It is collective.
void check_end_tokens(const models::Model& model, const data::Dataset& data, comm::Communicator& world);

}  // namespace shoal::trainer
