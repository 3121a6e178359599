#pragma once

#include <array>

#include "shoal/training/deepspeed/folder.h"
#include "shoal/training/deepspeed/torch_file.h"

// Finds each parameter's values among the ranks' flat buffers.
namespace shoal::deepspeed {

// A flat tensor, in order.
using Extents = std::vector<Extent>;

inline constexpr std::array kMomentNames = {"exp_avg", "exp_avg_sq"};

struct Parameter {
  std::string name;
  Shape shape;
  bool trainable;
  Extents values;                // The masters of one that is trainable.
  std::vector<Extents> moments;  // As in kMomentNames. None before the first update.
  int64_t updates = 0;
};

// The `optimizer_state_dict` of an optimizer file, and the state dict of the optimizer that ZeRO wraps.
Value zero_state(const TorchFile& file);
Value inner_state(const TorchFile& file);

// The number of ranks that share the state of which this optimizer file has a part.
int64_t count_partitions(const TorchFile& file);

// Trainable and frozen, without buffers and without the second names of tied ones. The two files are rank
// 0's.
std::vector<Parameter> locate_parameters(const TagFolder& folder, const TorchFile& model,
                                         const TorchFile& optimizer);

}  // namespace shoal::deepspeed
