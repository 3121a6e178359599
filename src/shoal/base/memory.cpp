#include "shoal/base/memory.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>

#include "shoal/base/error.h"

namespace shoal {
namespace {

struct Usage {
  int64_t resident = 0;
  int64_t files = 0;
  int64_t mark = 0;  // The highest sum of both.
};

Usage read_usage(pid_t process) {
  Usage usage;
  std::ifstream status(concat("/proc/", process, "/status"));
  for (std::string key, value; std::getline(status, key, ':') && std::getline(status, value);) {
    const auto bytes = [&] { return std::strtoll(value.c_str(), nullptr, 10) * 1024; };
    if (key == "RssAnon" || key == "RssShmem") usage.resident += bytes();
    if (key == "RssFile") usage.files = bytes();
    if (key == "VmHWM") usage.mark = bytes();
  }
  return usage;
}

}  // namespace

int64_t resident_bytes(pid_t process) { return read_usage(process).resident; }

int64_t PeakMemory::bytes() {
  const Usage usage = read_usage(::getpid());
  peak_ = std::max(peak_, usage.resident);
  // An old mark may hold pages of files that have been unmapped since, so only a new one counts.
  if (usage.mark > last_mark_) peak_ = std::max(peak_, usage.mark - std::max(usage.files, last_file_bytes_));
  last_mark_ = usage.mark;
  last_file_bytes_ = usage.files;
  return peak_;
}

}  // namespace shoal
