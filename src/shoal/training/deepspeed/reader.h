#pragma once

#include "shoal/training/deepspeed/partitions.h"
#include "shoal/training/optim/loss_scale.h"

namespace shoal::deepspeed {

struct GroupSettings {
  double lr;  // As the schedule last set it.
  double weight_decay;
};

// A ZeRO checkpoint with Adam's state: its counters and settings, and where its tensors lie.
struct ZeroCheckpoint {
  fs::path folder;
  int64_t ranks;
  DType dtype;
  std::vector<Parameter> parameters;

  int64_t steps;  // At least 1, and skipped ones included.
  int64_t skipped_steps;
  int64_t samples;
  int64_t micro_batch;
  optim::LossScaler::State loss_scale;

  bool decoupled_decay;  // AdamW rather than Adam.
  std::array<double, 2> betas;
  double eps;
  std::vector<GroupSettings> groups;
};

// Reads the pickles but no tensors. Throws an InputError that names any feature which cannot be imported.
ZeroCheckpoint read_checkpoint(const fs::path& source, const std::optional<std::string>& tag);

// Checks every byte of the parameters' values and moments against the archives' checksums.
void verify(const ZeroCheckpoint& checkpoint);

}  // namespace shoal::deepspeed
