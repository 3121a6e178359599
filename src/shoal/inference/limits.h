#pragma once

#include <cstdint>
#include <optional>

#include "shoal/inference/model_runner.h"

namespace shoal::inference {

// What the scheduler works within.
struct Limits {
  int64_t cache_blocks;
  int64_t spare_blocks;     // Kept for their prefixes when nobody uses them; see BlockAllocator.
  int64_t sequences;        // Running at once. At most `budget`, so that every decode joins every pass.
  int64_t budget;           // The tokens of a pass that decodes wait for.
  int64_t prompt_budget;    // The tokens of a pass without decodes, which can be longer.
  int64_t scored_rows = 1;  // The rows of logits that one pass may spend on prompts' log-probabilities.
  std::optional<int64_t> rope_changes_after;  // As in ModelInfo.
  bool rope_change_restarts = false;
};

// What the user chose. The rest follows from the model and the machine.
struct LimitChoices {
  std::optional<int64_t> cache_tokens;  // Rounded up to whole blocks.
  std::optional<int64_t> batch_tokens;
};

// What one rank has, before its weights are loaded.
struct Resources {
  int threads;
  int64_t memory_bytes;  // Of its device.
  bool on_gpu = false;
};

// Every rank calls it, and gets the least memory that any has. `neighbours` counts the ranks on this host.
Resources find_resources(int threads, int neighbours, comm::Communicator& world);

Limits choose_limits(const ModelInfo& model, const LimitChoices& choices, const Resources& rank);

}  // namespace shoal::inference
