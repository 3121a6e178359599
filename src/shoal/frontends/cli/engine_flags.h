#pragma once

#include <CLI/CLI.hpp>

#include <functional>

#include "shoal/inference/engine_config.h"

// The flags and startup code that `shoal generate` and `shoal serve` share.
namespace shoal::cli {

struct EngineFlags {
  inference::ModelRunnerOptions model;
  inference::LimitChoices limits;
  inference::SpeculationChoices speculation;
  std::optional<fs::path> generation_config;
  std::optional<int> ranks;
  std::optional<int> threads;
  bool print_plan = false;

  inference::EngineConfig configure(const inference::ModelInfo& info,
                                    const inference::Resources& rank) const {
    return inference::configure_engine(info, limits, speculation, rank);
  }
};

void add_engine_flags(CLI::App& group, EngineFlags& command);

// Starts or joins the ranks and opens the model. Rank 0 then calls `lead`, and the other ranks run the
// forward passes that it broadcasts until it returns.
void lead_or_follow(const EngineFlags& command, const std::vector<std::string>& arguments,
                    const std::function<void(inference::ModelRunner&, const inference::Resources&)>& lead);

}  // namespace shoal::cli
