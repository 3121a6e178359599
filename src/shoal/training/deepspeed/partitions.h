#pragma once

#include <array>

#include "shoal/training/deepspeed/folder.h"
#include "shoal/training/deepspeed/torch_file.h"

// Finds each parameter's values among the ranks' flat buffers.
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
};

// The `optimizer_state_dict` of an optimizer file, and the state dict of the optimizer that ZeRO wraps.
Value zero_state(const TorchFile& file);
Value inner_state(const TorchFile& file);

// The number of ranks over which the optimizer's state is partitioned.
int64_t count_partitions(const TorchFile& file);

// Returns the trainable and frozen parameters, without buffers or the aliases of tied parameters. The two
// files are rank 0's.
std::vector<Parameter> locate_parameters(const TagFolder& folder, const TorchFile& model,
                                         const TorchFile& optimizer);

}  // namespace shoal::deepspeed
