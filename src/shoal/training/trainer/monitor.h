#pragma once

#include <map>
#include <optional>

#include "shoal/io/config/settings.h"
#include "shoal/training/trainer/log_file.h"

namespace shoal::trainer {

// Writes a run's curves for TensorBoard or as CSV files, if the config enables those. Only one rank has one.
class Monitors {
 public:
  // A monitor with no output_path writes under `output_folder`.
  Monitors(const config::TrainSettings& settings, const fs::path& output_folder);

  // Adds a point to the curve `tag`, such as "Train/Samples/train_loss". Points wait in memory for flush().
  void record(std::string_view tag, double value, int64_t samples);
  void flush();

 private:
  std::optional<LogFile> tensorboard_;
  std::optional<fs::path> csv_folder_;
  std::map<std::string, LogFile> csv_files_;  // By tag.
};

}  // namespace shoal::trainer
