#include "shoal/training/trainer/monitor.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/io/config/sourced.h"
#include "shoal/training/trainer/tensorboard_events.h"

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
    tensorboard_ = new_event_file(create_folder(settings.tensorboard, "tensorboard", output_folder));
  }
  if (settings.csv_monitor.enabled)
    csv_folder_ = create_folder(settings.csv_monitor, "csv_monitor", output_folder);
}

void Monitors::record(std::string_view tag, double value, int64_t samples) {
  if (tensorboard_) tensorboard_->add(scalar_event(tag, value, samples));
  if (!csv_folder_) return;
  // As in DeepSpeed, "Train/Samples/lr" is appended to Train_Samples_lr.csv, with the columns "step" and "lr"
  // and the line ends of Python's csv module.
  std::string name(tag);
  std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == ' '; }, '_');
  const std::string header = concat("step,", tag.substr(tag.rfind('/') + 1), "\r\n");
  LogFile& file =
      csv_files_.try_emplace(std::string(tag), *csv_folder_ / (name + ".csv"), header).first->second;
  file.add(concat(samples, ",", config::number_text(value), "\r\n"));
}

void Monitors::flush() {
  if (tensorboard_) tensorboard_->flush();
  for (auto& [tag, file] : csv_files_) file.flush();
}

}  // namespace shoal::trainer
