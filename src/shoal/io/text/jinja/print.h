#pragma once

#include <optional>
#include <string>

#include "shoal/io/text/jinja/value.h"

// Converts template values to text, as Python does.
namespace shoal::text::jinja {

// Appends Python's str(value). An undefined value prints as nothing.
void print(const Value& value, std::string& out, Budget& budget);
std::string to_text(const Value& value, Budget& budget);

// Python's repr(value) and ascii(value).
std::string to_literal(const Value& value, Budget& budget);
std::string to_ascii_literal(const Value& value, Budget& budget);

// A string as it is, and anything else as its text.
Value stringify(const Value& value, Budget& budget);

// The value's text as markup, with HTML's special characters escaped unless it was markup already.
Value escape(const Value& value, Budget& budget);

// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace shoal::text::jinja
