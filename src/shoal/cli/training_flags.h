#pragma once

#include <CLI/CLI.hpp>

#include "shoal/train/options.h"

// The flags that `train` and `plan` share.
namespace shoal::cli {

struct LoraFlags {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  model::Lora rest;

  // Checks them, once they are parsed.
  std::optional<model::Lora> settle() const;
};

void add_settings_flags(CLI::App& group, config::TrainFlags& flags);
void add_tuning_flags(CLI::App& group, train::TrainOptions& options, LoraFlags& lora);

}  // namespace shoal::cli
