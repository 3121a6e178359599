#pragma once

#include <optional>
#include <string>

#include "shoal/io/config/resolve.h"
#include "shoal/training/memory/room.h"

// Searches for settings under which a job fits in memory. It changes only those that do not affect the
// result: the ZeRO stage, the micro-batch size, activation checkpointing and offload.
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

// The message for when nothing fits: how much the smallest layout lacks, and what else would help.
std::string explain_no_fit(const Inventory& model, const Job& job, const Room& room);

}  // namespace shoal::memory
