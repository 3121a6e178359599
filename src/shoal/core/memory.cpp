#include "shoal/core/memory.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>

#include "shoal/core/cgroup.h"
#include "shoal/core/error.h"

namespace shoal {
namespace {

struct Usage {
  int64_t resident = 0;
  int64_t files = 0;
  int64_t high_water = 0;  // VmHWM, the peak of resident + files.
};

Usage read_usage(pid_t process) {
  Usage usage;
  std::ifstream status(concat("/proc/", process, "/status"));
  for (std::string key, value; std::getline(status, key, ':') && std::getline(status, value);) {
    const auto bytes = [&] { return std::strtoll(value.c_str(), nullptr, 10) * 1024; };
    if (key == "RssAnon" || key == "RssShmem") usage.resident += bytes();
    if (key == "RssFile") usage.files = bytes();
    if (key == "VmHWM") usage.high_water = bytes();
  }
  return usage;
}

// Reads a file such as /proc/meminfo, whose lines each start with a name and a number.
std::optional<int64_t> number_named(std::string_view name, const fs::path& path) {
  std::ifstream file(path);
  for (std::string key, rest; file >> key && std::getline(file, rest);) {
    if (key == name) return std::strtoll(rest.c_str(), nullptr, 10);
  }
  return std::nullopt;
}

// The page cache counts against the limit too, but is ignored here because the kernel can drop it.
std::optional<int64_t> available_in_cgroup(const fs::path& folder) {
  int64_t limit = 0;
  if (std::ifstream(folder / "memory.max") >> limit) {
    return limit - number_named("anon", folder / "memory.stat").value_or(0);
  }
  if (std::ifstream(folder / "memory.limit_in_bytes") >> limit) {
    return limit - number_named("total_rss", folder / "memory.stat").value_or(0);
  }
  return std::nullopt;
}

}  // namespace

int64_t available_bytes(const fs::path& root) {
  const std::optional<int64_t> kibibytes = number_named("MemAvailable:", root / "proc/meminfo");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : ::sysconf(_SC_AVPHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : cgroup_folders("memory", root)) {
    bytes = std::min(bytes, available_in_cgroup(folder).value_or(bytes));
  }
  return std::max<int64_t>(bytes, 0);
}

int64_t resident_bytes(pid_t process) { return read_usage(process).resident; }

int64_t PeakMemory::bytes() {
  const Usage usage = read_usage(::getpid());
  peak_ = std::max(peak_, usage.resident);
  // An unchanged high-water mark may include files that have been unmapped since, so only a new one counts.
  if (usage.high_water > last_high_water_)
    peak_ = std::max(peak_, usage.high_water - std::max(usage.files, last_file_bytes_));
  last_high_water_ = usage.high_water;
  last_file_bytes_ = usage.files;
  return peak_;
}

}  // namespace shoal
