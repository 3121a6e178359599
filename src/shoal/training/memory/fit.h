#pragma once

#include <optional>
#include <string>

#include "shoal/io/config/resolve.h"
#include "shoal/training/memory/footprint.h"

// Checks whether a job fits in the memory that is available, and searches for settings under which it does.
namespace shoal::memory {

// The free space where these settings swap, or else in `fallback`. Neither folder need exist yet.
Capacity disk_capacity(const config::OffloadSettings& offload, const fs::path& fallback);

// Returns nothing if the job fits, and else a phrase such as "41.2 GiB of host memory for 2 ranks, and 22.9
// GiB is available". `margin` is as in Footprint::total, but the phrase never shows less than the plain
// estimate.
std::optional<std::string> find_shortage(const Footprint& footprint, const Job& job, const Capacity& capacity,
                                         double margin);

// The margins for refusing a run, which must not hit one that fits, and for recommending one, which must not
// fail.
inline constexpr double kRefusalMargin = 0.8;
inline constexpr double kAdviceMargin = 1.15;

struct Choice {
  Job job;
  Footprint footprint;
  bool changes_offload = false;
};

// It changes only settings that do not affect the result: the ZeRO stage, the micro-batch size, activation
// checkpointing and offload.
std::optional<Choice> fastest_that_fits(const Inventory& model, const Job& job, const Capacity& capacity);

// For a job with --batch-tokens: the tokens of the largest micro-batch, up to the fast size, with which it
// fits. If none does, it is the longest row's.
int64_t fitting_micro_batch_tokens(const Inventory& model, const Job& job, const Capacity& capacity);

// The config that `flags` name, if any, with the choice written into it. It replaces the flags --zero-stage,
// --micro-batch and --grad-accum. No key can hold the choice of --micro-batch-tokens.
Json ds_config_for(const Choice& choice, const config::TrainFlags& flags);

// The message for when nothing fits: how much the smallest layout lacks, and what else would help.
std::string explain_no_fit(const Inventory& model, const Job& job, const Capacity& capacity);

}  // namespace shoal::memory
