#pragma once

#include "shoal/training/trainer/log_file.h"
#include "shoal/training/trainer/monitor.h"

namespace shoal::trainer {

// Writes a new TensorBoard event file in `folder`. TensorBoard joins a folder's files into one run.
class TensorBoardMonitor : public Monitor {
 public:
  explicit TensorBoardMonitor(const fs::path& folder);

  void record(std::string_view tag, double value, int64_t samples) override;
  void flush() override;

 private:
  LogFile file_;
};

}  // namespace shoal::trainer
