#pragma once

#include <optional>
#include <string_view>

#include "shoal/core/json.h"

namespace shoal::config {

// Parses a hand-written JSON object, as DeepSpeed's Hjson parser does. It allows comments, extra or missing
// commas, single or no quotes, Python's True, False and None, and missing outer braces. A repeated key is an
// error. Messages start with `source`, the line and the column.
Json parse_lenient_json(std::string_view text, std::string_view source);

// Empty unless all of `text` is a number. The result may be infinite, but is never NaN.
std::optional<double> parse_number(std::string_view text);

}  // namespace shoal::config
