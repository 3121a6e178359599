#pragma once

#include <map>
#include <string>
#include <utility>

#include "shoal/training/trainer/log_file.h"
#include "shoal/training/trainer/monitor.h"

namespace shoal::trainer {

// Writes a file for each tag, as DeepSpeed does: "Train/Samples/lr" goes to Train_Samples_lr.csv, with
// the columns "step" and "lr". An existing file is continued.
class CsvMonitor : public Monitor {
 public:
  explicit CsvMonitor(fs::path folder) : folder_(std::move(folder)) {}

  void record(std::string_view tag, double value, int64_t samples) override;
  void flush() override;

 private:
  fs::path folder_;
  std::map<std::string, LogFile> files_;  // By tag.
};

}  // namespace shoal::trainer
