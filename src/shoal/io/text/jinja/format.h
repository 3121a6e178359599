#pragma once

#include <optional>
#include <string>

#include "shoal/io/text/jinja/value.h"

// Python's two kinds of string formatting. If the pattern is markup, the inserted values are escaped.
namespace shoal::text::jinja {

// `pattern % arguments`.
Value format_percent(const Value& pattern, const Value& arguments, Budget& budget);

// `pattern.format(*positional, **named)`.
Value format_braces(const Value& pattern, const Items& positional, const Entries& named, Budget& budget);

// How to lay out one value, in the terms of Python's format specifications.
struct FormatSpec {
  std::string_view fill = " ";
  char align = 0;  // One of "<>^=". By default numbers go to the right and text to the left.
  char sign = '-';
  bool no_negative_zero = false;
  bool alternate = false;
  size_t width = 0;
  char grouping = 0;
  std::optional<size_t> precision;  // For an integer, the least number of digits.
  char type = 0;
};

// Each refuses a type that does not suit its kind of value.
std::string format_text(std::string_view text, const FormatSpec& spec, Budget& budget);
std::string format_integer(const Value& integer, const FormatSpec& spec, Budget& budget);
std::string format_real(double real, const FormatSpec& spec, Budget& budget);

// The text between `before` and `after` copies of `fill`.
std::string padded(std::string_view text, size_t before, size_t after, std::string_view fill, Budget& budget);

// The text of one code point. Any other number is an InputError.
std::string character_with_code(int64_t code);

}  // namespace shoal::text::jinja
