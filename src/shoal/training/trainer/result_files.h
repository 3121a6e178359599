#pragma once

#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

// Returns the model's tokenizer, template and generation settings, changed so that the result is prompted and
// stops the way it was trained.
models::AuxiliaryFiles result_auxiliary_files(const models::Model& model, const RowOptions& rows,
                                              const data::Dataset& data);

}  // namespace shoal::trainer
