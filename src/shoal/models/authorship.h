#pragma once

#include <set>
#include <vector>

#include "shoal/io/hub/safetensors.h"

// Which files of a model folder Shoal wrote, and so may replace. The metadata of a result's weights lists the
// checksums of the other files, which keeps the knowledge in any copy and adds no file to the folder.
namespace shoal::models {

// That metadata's key, and its value for the files that are in `folder` now.
inline constexpr const char* kFileListKey = "shoal_files";
std::string list_files(const fs::path& folder);

// Whether the weights are Shoal's but have no list, as those of release 0.1.0.
bool has_unlisted_result(const fs::path& folder);

// Those of model_files() that Shoal wrote and nobody has changed. Without a list, a file counts if it is a
// copy of its namesake in one of the `sources`.
std::set<fs::path> files_written_by_shoal(const fs::path& folder, const std::vector<fs::path>& sources);

}  // namespace shoal::models
