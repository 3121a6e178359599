#pragma once

#include <array>
#include <set>

#include "shoal/training/deepspeed/folder.h"
#include "shoal/training/deepspeed/torch_file.h"
#include "shoal/training/optim/loss_scale.h"

namespace shoal::deepspeed {

// The consecutive parts of one flat tensor.
using Extents = std::vector<Extent>;

inline constexpr std::array kMomentNames = {"exp_avg", "exp_avg_sq"};

struct Parameter {
  std::string name;
  Shape shape;
  bool trainable;
  Extents values;                // The master weights, if it is trainable.
  std::vector<Extents> moments;  // As in kMomentNames. None before the first update.
  int64_t updates = 0;
  bool is_buffer = false;
};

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
// Buffers are left out unless they are among the `wanted` names.
ZeroCheckpoint read_checkpoint(const fs::path& source, const std::optional<std::string>& tag,
                               const std::set<std::string>& wanted = {});

// Checks every byte of the parameters' values and moments against the archives' checksums.
void verify(const ZeroCheckpoint& checkpoint);

}  // namespace shoal::deepspeed
