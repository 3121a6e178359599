#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "shoal/inference/model_runner.h"

namespace shoal::inference {

// The scheduler's limits on the cache and on the size of a batch.
struct Limits {
  layout::CacheSize cache;  // A recurrent model needs more states than `sequences`, and any other has none.
  layout::CacheSize spare;  // What the prefix cache keeps while no sequence uses it; see BlockAllocator.
  int64_t sequences;        // Running at once. At most `budget`, so that all can decode in each step.
  int64_t budget;           // The most tokens in a batch that has decoding sequences.
  int64_t prompt_budget;    // The most tokens in a batch of prompts alone, which may be larger.
  int64_t scored_rows = 1;  // The most rows of logits in a batch for scoring prompts or verifying drafts.
  std::optional<int64_t> window;  // This and the next two are as in ModelInfo.
  std::optional<int64_t> rope_changes_after;
  bool rope_change_restarts = false;
};

// The most blocks that one token's sliding window can touch.
int64_t blocks_in_window(int64_t window);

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

// Collective. Every rank gets the least memory that any has. `neighbours` counts the ranks on this host.
Resources find_resources(int threads, int neighbours, comm::Communicator& world);

Limits choose_limits(const ModelInfo& model, const LimitChoices& choices, const Resources& rank);

// The limits of a model and of its draft model, which share the memory. Their caches divide it by the size of
// a token.
std::pair<Limits, Limits> choose_limits_with_draft(const ModelInfo& model, const ModelInfo& draft,
                                                   const LimitChoices& choices, const Resources& rank);

}  // namespace shoal::inference
