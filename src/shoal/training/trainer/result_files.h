#pragma once

#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

// The model's tokenizer, template and generation settings, changed so that the result is prompted and stops
// the way it was trained.
models::AuxiliaryFiles result_companions(const models::Model& model, const RowOptions& rows,
                                         const data::Dataset& data);

}  // namespace shoal::trainer
