#pragma once

#include <CLI/CLI.hpp>

#include "shoal/training/trainer/options.h"

// The flags that `train` and `plan` share.
namespace shoal::cli {

struct LoraFlags {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  nn::Lora rest;

  // Checks them, once they are parsed.
  std::optional<nn::Lora> settle() const;
};

void add_settings_flags(CLI::App& group, config::TrainFlags& flags);
void add_tuning_flags(CLI::App& group, trainer::TrainOptions& options, LoraFlags& lora);

}  // namespace shoal::cli
