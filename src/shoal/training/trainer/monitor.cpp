#include "shoal/training/trainer/monitor.h"

#include "shoal/core/error.h"
#include "shoal/training/trainer/csv_monitor.h"
#include "shoal/training/trainer/tensorboard_monitor.h"

namespace shoal::trainer {
namespace {

fs::path create_folder(const config::MonitorSettings& monitor, std::string_view section,
                       const fs::path& output_folder) {
  fs::path folder = (monitor.output_path.empty() ? output_folder : monitor.output_path) / monitor.job_name;
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create ", folder, ": ", error.message(), "; change ", section, ".output_path");
  return folder;
}

}  // namespace

Monitors::Monitors(const config::TrainSettings& settings, const fs::path& output_folder) {
  if (settings.tensorboard.enabled) {
    monitors_.push_back(std::make_unique<TensorBoardMonitor>(
        create_folder(settings.tensorboard, "tensorboard", output_folder)));
  }
  if (settings.csv_monitor.enabled) {
    monitors_.push_back(
        std::make_unique<CsvMonitor>(create_folder(settings.csv_monitor, "csv_monitor", output_folder)));
  }
}

void Monitors::record(std::string_view tag, double value, int64_t samples) {
  for (const auto& monitor : monitors_) monitor->record(tag, value, samples);
}

void Monitors::flush() {
  for (const auto& monitor : monitors_) monitor->flush();
}

}  // namespace shoal::trainer
