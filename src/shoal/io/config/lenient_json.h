#pragma once

#include <optional>
#include <string_view>

#include "shoal/core/json.h"

namespace shoal::config {

// Reads an object as people write one: with comments, spare or missing commas, single quotes or none,
// Python's True, False and None, and perhaps no outer braces. A repeated key is refused. Errors start
// with `source`, the line and the column.
Json parse_lenient_json(std::string_view text, std::string_view source);

// The number that the whole of `text` spells. It may be infinite, but is never NaN.
std::optional<double> parse_number(std::string_view text);

}  // namespace shoal::config
