#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "shoal/io/config/settings.h"

namespace shoal::trainer {

// One place where a run's curves go.
class Monitor {
 public:
  virtual ~Monitor() = default;
  virtual void record(std::string_view tag, double value, int64_t samples) = 0;
  virtual void flush() = 0;
};

// The monitors that the config enables, perhaps none. Only one rank should make them.
class Monitors {
 public:
  // A monitor with no output_path writes under `output_folder`.
  Monitors(const config::TrainSettings& settings, const fs::path& output_folder);

  // Adds a point to the curve `tag`, such as "Train/Samples/train_loss". Points wait in memory for flush().
  void record(std::string_view tag, double value, int64_t samples);
  void flush();

 private:
  std::vector<std::unique_ptr<Monitor>> monitors_;
};

}  // namespace shoal::trainer
