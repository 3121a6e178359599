#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/training/optim/elementwise.h"
#include "shoal/training/zero/param_shard.h"

namespace shoal::zero {

// Where a matrix stands between two of ZenFlow's updates of its unimportant columns. It is the same on every
// rank, and is what a checkpoint holds of the matrix besides its tensors.
struct ZenFlowInterval {
  std::vector<bool> important;  // By column. Empty before the first selection.
  bool selection_due = true;
  int64_t summed = 0;               // Gradients in the sum.
  int64_t unimportant_updates = 0;  // What ParamShard::steps is to the important columns.
  bool next_pending = false;        // The worker has been given an update that is not in the weights yet.
  double important_score = 0, unimportant_score = 0;  // Mean scores, added up over the summed gradients.
  // What the sum gets if the interval ends now: the rule of the last step, for update `rest_updates` + 1.
  std::optional<kernels::Adam> rule;

  bool sum_is_pending() const { return summed > 0 && rule; }
  bool has_pending_updates() const { return next_pending || sum_is_pending(); }

  LargeJson to_json() const;
  static ZenFlowInterval from_json(const LargeJson& saved, const layout::TensorSpec& spec);
};

// Part of one of a piece's fp32 arrays, by its name in a checkpoint. Undefined if there is none of that name.
using StateSource = std::function<at::Tensor(const ParamShard&, const std::string& name, layout::Range part)>;

// The masters and moments of part of a piece, on the host, as they would be if the interval ended now.
// Neither the piece nor the interval changes. `source` gives the sum and the worker's masters.
optim::Values with_pending_updates(const ParamShard& shard, const ZenFlowInterval& interval,
                                   layout::Range part, const StateSource& source);

// Once a piece has a checkpoint's complete weights and its moments, gives it the masters that training goes
// on from. Pending updates for which the piece has no arrays, because ZenFlow or its overlap was turned off,
// are applied now. Returns what is left of the interval.
ZenFlowInterval resume_interval(const ParamShard& shard, ZenFlowInterval saved,
                                const StateSource& checkpoint);

// Adam's moments start at zero, and after n updates have come 1 - beta^n of the way. These factors make those
// that have had `from` updates look as if they had had `to`.
std::array<double, 2> moment_factors(const kernels::Adam& adam, int64_t from, int64_t to);

}  // namespace shoal::zero
