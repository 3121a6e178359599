#include "shoal/train/csv_monitor.h"

#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/config/sourced.h"

namespace shoal::train {

// Lines end as those of Python's csv module do.
constexpr std::string_view kLineEnd = "\r\n";

void CsvMonitor::record(std::string_view tag, double value, int64_t samples) {
  pending_[std::string(tag)] += concat(samples, ",", config::number_text(value), kLineEnd);
}

void CsvMonitor::flush() {
  for (const auto& [tag, rows] : pending_) {
    std::string name = tag;
    std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == ' '; }, '_');
    File file(folder_ / (name + ".csv"), File::Mode::Append);
    if (file.size() == 0) file.write(concat("step,", tag.substr(tag.rfind('/') + 1), kLineEnd));
    file.write(rows);
  }
  pending_.clear();
}

}  // namespace shoal::train
