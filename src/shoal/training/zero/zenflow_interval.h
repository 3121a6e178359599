#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/training/optim/elementwise.h"
#include "shoal/training/zero/param_shard.h"

namespace shoal::zero {

// A matrix's progress between two of ZenFlow's updates of its unimportant columns. It is the same on every
// rank, and a checkpoint stores it as JSON.
struct ZenFlowInterval {
  std::vector<bool> important;  // One for each column; empty before the first selection.
  bool selection_due = true;
  int64_t summed = 0;               // The number of gradients accumulated so far.
  int64_t unimportant_updates = 0;  // For bias correction. The important columns use ParamShard::steps.
  bool next_pending = false;        // The worker has an update that is not in the weights yet.
  double important_score = 0, unimportant_score = 0;  // Mean column scores, summed over those gradients.
  // The rule for the accumulated gradient if the interval ends now. It has the last step's learning rate, and
  // the bias correction of update `unimportant_updates` + 1.
  std::optional<kernels::Adam> rule;

  bool sum_is_pending() const { return summed > 0 && rule; }
  bool has_pending_updates() const { return next_pending || sum_is_pending(); }

  LargeJson to_json() const;
  static ZenFlowInterval from_json(const LargeJson& saved, const layout::TensorSpec& spec);
};

// Reads part of a shard's fp32 state by its name in checkpoints. Returns undefined if there is no such state.
using StateSource = std::function<at::Tensor(const ParamShard&, const std::string& name, layout::Range part)>;

// Computes on the host the master weights and moments that `part` would have if the interval ended now, and
// changes nothing. `source` supplies the accumulated gradient and the worker's master weights.
optim::Values with_pending_updates(const ParamShard& shard, const ZenFlowInterval& interval,
                                   layout::Range part, const StateSource& source);

// Call this after loading a checkpoint's weights and moments. It restores the master weights from which
// training continues. If ZenFlow or its overlap has since been turned off, the shard cannot hold the pending
// updates, so they are applied now. Returns the interval that remains.
ZenFlowInterval resume_interval(const ParamShard& shard, ZenFlowInterval saved,
                                const StateSource& checkpoint);

// Adam's moments are biased by 1 - beta^n after n updates. These factors convert moments that have had `from`
// updates to the bias of `to` updates, for a column that changes between important and unimportant.
std::array<double, 2> moment_factors(const kernels::Adam& adam, int64_t from, int64_t to);

}  // namespace shoal::zero
