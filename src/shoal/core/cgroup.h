#pragma once

#include <string_view>
#include <vector>

#include "shoal/core/file.h"

namespace shoal {

// Returns the folder of this process's cgroup (v1 or v2) for `controller`, then those of its ancestors, whose
// limits apply too. Some may not exist. Tests pass a `root` that holds a fake /proc and /sys.
std::vector<fs::path> cgroup_folders(std::string_view controller, const fs::path& root);

}  // namespace shoal
