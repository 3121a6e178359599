#include "shoal/core/cgroup.h"

#include <fstream>

#include "shoal/core/error.h"

namespace shoal {

std::vector<fs::path> cgroup_folders(std::string_view controller, const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;  // Empty in version 2.
  std::string name;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, name)) {
    const bool is_listed =
        concat(",", controllers, ",").find(concat(",", controller, ",")) != std::string::npos;
    if (!controllers.empty() && !is_listed) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (is_listed ? controller : "");
    // Inside a container the path may be the host's, while the group itself is mounted at the top.
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      folders.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace shoal
