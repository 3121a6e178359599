#include "shoal/training/memory/room.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <set>

#include "shoal/core/strings.h"

namespace shoal::memory {
namespace {

fs::path nearest_existing(const fs::path& folder) {
  fs::path path = fs::absolute(folder);
  for (std::error_code ignored; !fs::exists(path, ignored) && path.has_relative_path();) {
    path = path.parent_path();
  }
  return path;
}

}  // namespace

Room room_on_disk(const config::OffloadSettings& offload, const fs::path& fallback) {
  std::vector<fs::path> folders;
  for (const config::Placement& placement : {offload.optimizer, offload.weights}) {
    if (placement.tier == config::Tier::Disk) folders.push_back(placement.folder);
  }
  if (folders.empty()) folders.push_back(fallback);

  Room room{.disk = 0, .swap_folder = folders.front(), .disk_is_memory = true};
  std::set<dev_t> counted;
  for (const fs::path& folder : folders) {
    const fs::path existing = nearest_existing(folder);
    struct stat file{};
    struct statfs system{};
    // The error is left to the code that opens the swap file, which explains it better.
    if (::stat(existing.c_str(), &file) != 0 || ::statfs(existing.c_str(), &system) != 0) {
      return {.swap_folder = folders.front()};
    }
    if (counted.insert(file.st_dev).second) {
      room.disk += static_cast<double>(system.f_bavail) * system.f_bsize;
    }
    room.disk_is_memory &= system.f_type == TMPFS_MAGIC;
  }
  return room;
}

std::optional<std::string> find_shortage(const Footprint& footprint, const Job& job, const Room& room,
                                         double margin) {
  const auto needs = [&](double factor) {
    const Bytes rank = footprint.total(factor);
    const double disk = rank.disk * job.ranks_per_host;
    return Bytes{rank.host * job.ranks_per_host + (room.disk_is_memory ? disk : 0), rank.device, disk};
  };
  const auto phrase = [](double needed, const std::string& of_what, double available) {
    return concat(format_bytes(whole_bytes(needed)), " of ", of_what, ", and ",
                  format_bytes(whole_bytes(available)), " is available");
  };
  const Bytes judged = needs(margin), shown = needs(std::max(1.0, margin));
  const std::string ranks = job.ranks_per_host > 1 ? concat(" for ", job.ranks_per_host, " ranks") : "";
  if (judged.device > room.device) return phrase(shown.device, "memory on each GPU", room.device);
  if (judged.host > room.host) {
    const bool swaps_to_memory = room.disk_is_memory && judged.disk > 0;
    return phrase(shown.host, concat("host memory", ranks, swaps_to_memory ? " (nvme_path is a tmpfs)" : ""),
                  room.host);
  }
  if (judged.disk > room.disk) {
    return phrase(shown.disk, concat("space in ", room.swap_folder, ranks), room.disk);
  }
  return std::nullopt;
}

int64_t whole_bytes(double bytes) { return static_cast<int64_t>(std::min(bytes, 0x1p62)); }

}  // namespace shoal::memory
