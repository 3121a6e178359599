#pragma once

#include <string>
#include <string_view>

#include "shoal/io/text/jinja/syntax.h"

namespace shoal::text::jinja {

// Parses a Jinja template. Bad or unsupported syntax is an InputError that starts with `origin` and the line.
Program parse(std::string_view source, const std::string& origin);

}  // namespace shoal::text::jinja
