#pragma once

#include <optional>
#include <string>

#include "shoal/frontends/cli/engine_flags.h"
#include "shoal/inference/options.h"

namespace shoal::cli {

// What the flags of `shoal generate` say. With neither kind of prompt, it holds a conversation.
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

// Rank 0's part: reads the prompts, and prints replies until all are done, the reader goes or a signal comes.
void run_generation(const GenerateCommand& command, inference::ModelRunner& runner,
                    const inference::Resources& rank);

}  // namespace shoal::cli
