#pragma once

#include <string_view>

#include "shoal/core/file.h"

namespace shoal::data {

// Data that is not JSON is refused with the command that converts it.

// For a path that does not exist and reads like "owner/name".
void refuse_hub_name(const fs::path& path);

// For Parquet, CSV, compressed files and the like. `start` is the file's first bytes.
void refuse_foreign_file(const fs::path& path, std::string_view start);

}  // namespace shoal::data
