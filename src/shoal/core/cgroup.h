#pragma once

#include <string_view>
#include <vector>

#include "shoal/core/file.h"

namespace shoal {

// The folders whose limits on `controller` bind this process: its cgroup's (v1 or v2) and those above it. Not
// all of them need exist. /proc and /sys are looked for under `root`.
std::vector<fs::path> cgroup_folders(std::string_view controller, const fs::path& root);

}  // namespace shoal
