#pragma once

#include <vector>

#include "shoal/io/config/settings.h"
#include "shoal/models/outline.h"
#include "shoal/training/memory/activations.h"

namespace shoal::memory {

// A model in numbers, as the tensor-parallel rank with the largest share has it, before ZeRO shards it.
struct Inventory {
  // Parameters that differ only in name, such as a block's experts.
  struct Alike {
    layout::TensorSpec spec;
    double elements;  // Of them all.
  };

  struct Unit {
    std::vector<Alike> trainable_tensors;
    double trainable = 0;  // Elements.
    double all = 0;
    Activations activations;
    bool has_backward = false;
  };

  // Of the settings, only the dtype and tensor parallelism count. `quiet` is as for models::plan_split.
  Inventory(const models::Outline& model, const config::TrainSettings& settings, bool on_gpu, bool quiet);

  Arithmetic arithmetic;
  std::vector<Unit> units;  // The root, then the blocks.
  double hidden_size;
  double head_ids = 0;
  double multiplies_per_token = 0;

  // Over all tensor-parallel ranks.
  int64_t parameters = 0;
  std::vector<int64_t> trainable_parameters;  // By unit.
};

}  // namespace shoal::memory
