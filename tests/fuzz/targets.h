#pragma once

#include <string_view>

#include "shoal/core/file.h"

namespace shoal::fuzz {

// Hands `bytes` to one of Shoal's parsers, and uses what comes out. It may throw an InputError, and nothing
// else. `folder` is the target's own, and has a model.
using Target = void (*)(std::string_view bytes, const fs::path& folder);

Target target_named(std::string_view name);

}  // namespace shoal::fuzz
