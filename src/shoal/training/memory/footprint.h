#pragma once

#include <array>
#include <limits>
#include <string_view>

#include "shoal/training/memory/inventory.h"
#include "shoal/training/zero/policy.h"

namespace shoal::memory {

// In tokens. A micro-batch is taken to hold the longest row, and rows of the typical length besides.
struct Rows {
  double longest = 0;
  double typical = 0;
  double count = std::numeric_limits<double>::infinity();
};

struct Job {
  config::TrainSettings settings;
  bool activation_checkpointing = false;
  Rows rows;
  int ranks = 1;
  int ranks_per_host = 1;
  int threads = 1;  // Of a rank.
};

// Without a GPU, everything that is not on disk is on the host.
struct Bytes {
  double host = 0;
  double device = 0;
  double disk = 0;
};

// What the largest rank holds at its peak.
struct Footprint {
  // These follow from the shapes, and are exact.
  Bytes weights, gradients, optimizer;
  // These are estimates. Buffers are whatever else a step holds: gathered units, logits and swap buffers.
  Bytes activations, buffers, program;

  // With the estimates multiplied by `doubt`.
  Bytes total(double doubt = 1) const;
  std::array<std::pair<std::string_view, Bytes>, 6> by_name() const;
};

zero::Policy policy_of(const Inventory& model, const Job& job);

// The tokens of one micro-batch.
double tokens_of(const Job& job);

Footprint predict(const Inventory& model, const Job& job);

}  // namespace shoal::memory
