#pragma once

#include <optional>
#include <string>

#include "shoal/io/config/resolve.h"
#include "shoal/training/memory/room.h"

// The search for a way to fit. It changes only what leaves the result alone: the stage, the split of the
// batch into micro-batches, activation checkpointing and offload.
namespace shoal::memory {

struct Choice {
  Job job;
  Footprint footprint;
  bool changes_offload = false;
};

std::optional<Choice> fastest_that_fits(const Inventory& model, const Job& job, const Room& room);

// The config that `flags` name, if any, with the choice written into it. It replaces the flags --zero-stage,
// --micro-batch and --grad-accum.
Json ds_config_for(const Choice& choice, const config::TrainFlags& flags);

// For when nothing fits: sentences on what the thriftiest way lacks, and on what else would help.
std::string explain_no_fit(const Inventory& model, const Job& job, const Room& room);

}  // namespace shoal::memory
