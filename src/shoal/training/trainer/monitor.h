#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "shoal/core/file.h"
#include "shoal/io/config/settings.h"

namespace shoal::trainer {

// An append-only log whose failure must not end a run, so nothing here throws. After one warning, records
// that cannot be written wait in memory for the next flush. The file never ends in a partial record.
class LogFile {
 public:
  // The header is written first if the file is empty.
  explicit LogFile(fs::path path, std::string header = "")
      : path_(std::move(path)), header_(std::move(header)) {}

  void add(std::string_view record) { pending_ += record; }

  enum class Until { Written, OnDisk };
  void flush(Until until = Until::Written);

 private:
  fs::path path_;
  std::string header_;
  std::string pending_;
  bool has_warned_ = false;
};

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
