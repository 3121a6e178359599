#pragma once

#include <optional>
#include <string>

#include "shoal/frontends/cli/engine_flags.h"
#include "shoal/inference/options.h"

namespace shoal::cli {

// The parsed flags of `shoal generate`. Without `prompt` or `prompts`, it holds an interactive conversation.
struct GenerateCommand {
  EngineFlags engine;
  std::optional<std::string> prompt;
  std::optional<fs::path> prompts;
  bool chat = false;
  std::optional<std::string> system;
  std::optional<fs::path> chat_template;
  inference::GenerationOptions options;
  bool json = false;
  std::optional<fs::path> stats;
};

// Runs on rank 0. It prints replies until all are done, standard output closes or a stop signal arrives.
void run_generation(const GenerateCommand& command, inference::ModelRunner& runner,
                    const inference::Resources& rank);

}  // namespace shoal::cli
