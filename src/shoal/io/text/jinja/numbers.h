#pragma once

#include <optional>
#include <string_view>

#include "shoal/io/text/jinja/value.h"

// Python's conversions between numbers and text.
namespace shoal::text::jinja {

// Python's int(text, base) and float(text). Empty where those fail. Base 0 goes by a prefix such as 0x.
std::optional<Value> parse_integer(std::string_view text, int base);
std::optional<double> parse_real(std::string_view text);

// Python's int(number), for a number of any kind.
Value truncated(const Value& number, Budget& budget);

// As printf's %f, %e or %g gives it, in no particular locale.
std::string real_digits(double real, char type, int precision);

}  // namespace shoal::text::jinja
