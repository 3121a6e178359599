#pragma once

#include <set>
#include <vector>

#include "shoal/io/hub/safetensors.h"

// Tells which files of a model folder Shoal wrote, and so may replace. The safetensors metadata of the
// weights lists the other files' checksums. That record survives copying, and needs no extra file.
namespace shoal::models {

// The metadata key of that list. list_files builds its value from the files now in `folder`.
inline constexpr const char* kFileListKey = "shoal_files";
std::string list_files(const fs::path& folder);

// Whether Shoal wrote the weights but they have no list, as in release 0.1.0.
bool has_unlisted_result(const fs::path& folder);

// Returns the model_files() that Shoal wrote and nobody has changed. Without a list, a file counts if one of
// the `sources` has an identical file of the same name.
std::set<fs::path> files_written_by_shoal(const fs::path& folder, const std::vector<fs::path>& sources);

}  // namespace shoal::models
