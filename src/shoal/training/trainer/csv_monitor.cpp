#include "shoal/training/trainer/csv_monitor.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/io/config/sourced.h"

namespace shoal::trainer {

// Lines end as those of Python's csv module do.
constexpr std::string_view kLineEnd = "\r\n";

void CsvMonitor::record(std::string_view tag, double value, int64_t samples) {
  std::string name(tag);
  std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == ' '; }, '_');
  const std::string header = concat("step,", tag.substr(tag.rfind('/') + 1), kLineEnd);
  LogFile& file = files_.try_emplace(std::string(tag), folder_ / (name + ".csv"), header).first->second;
  file.add(concat(samples, ",", config::number_text(value), kLineEnd));
}

void CsvMonitor::flush() {
  for (auto& [tag, file] : files_) file.flush();
}

}  // namespace shoal::trainer
