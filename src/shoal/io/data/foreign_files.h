#pragma once

#include <string_view>

#include "shoal/core/file.h"

namespace shoal::data {

// Recognizes data that is not a JSON file, and rejects it with a command that converts it.

// Rejects a path that does not exist and looks like a hub data set's "owner/name".
void refuse_hub_name(const fs::path& path);

// Rejects Parquet, CSV, compressed files and the like. `start` is the file's first bytes.
void refuse_foreign_file(const fs::path& path, std::string_view start);

}  // namespace shoal::data
