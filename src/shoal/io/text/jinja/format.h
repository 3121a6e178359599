#pragma once

#include "shoal/io/text/jinja/value.h"

// Python's two kinds of string formatting. If the pattern is markup, the inserted values are escaped.
namespace shoal::text::jinja {

// `pattern % arguments`.
Value format_percent(const Value& pattern, const Value& arguments, Budget& budget);

// `pattern.format(*positional, **named)`.
Value format_braces(const Value& pattern, const Items& positional, const Entries& named, Budget& budget);

}  // namespace shoal::text::jinja
