#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "shoal/core/error.h"

namespace shoal {

template <typename Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += concat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

// Returns nothing unless all of `text` is one decimal number that fits the type.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

// Removes spaces, tabs and line breaks from both ends.
std::string_view trimmed(std::string_view text);

// Changes ASCII letters only.
std::string to_lower(std::string_view text);

// Returns the candidate of which `word` is most likely a misspelling, if any is close enough.
std::optional<std::string> closest_match(std::string_view word, std::span<const std::string> candidates);

// Formats a size as in "512 B" or "1.5 GiB".
std::string format_bytes(int64_t bytes);

// Formats a time as in "42s", "3m05s" or "2h10m".
std::string format_duration(double seconds);

// Returns an environment variable's value. An empty value counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace shoal
