#pragma once

#include "shoal/models/model.h"
#include "shoal/training/engine/sharded_writer.h"

namespace shoal::trainer {

// The model's tensors, or only the adapter's. `field` is the weights, or the masters of those that have one.
engine::TensorSet weight_tensors(const models::Model& model, const zero::ShardedModel& sharded,
                                 zero::ModelState field);

}  // namespace shoal::trainer
