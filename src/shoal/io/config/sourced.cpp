#include "shoal/io/config/sourced.h"

#include <array>
#include <charconv>
#include <cmath>

#include "shoal/core/strings.h"

namespace shoal::config {

void Range::check(double value, std::string_view source) const {
  if (value >= low && (below_high ? value < high : value <= high)) return;
  std::string rule = concat(std::isfinite(value) ? "" : "a finite number, ", "at least ", number_text(low));
  if (high < kNotNegative.high) {
    rule += concat(below_high ? " and below " : " and at most ", number_text(high));
  }
  reject(source, " is ", number_text(value), ", but must be ", rule);
}

std::string number_text(double value) {
  const bool whole = std::abs(value) < 1e15 && value == std::trunc(value);
  const auto format = whole ? std::chars_format::fixed : std::chars_format::general;
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value, format).ptr};
}

MaybeSourced<std::string> one_of(MaybeSourced<std::string> name, std::span<const std::string> names) {
  if (!name) return name;
  for (const std::string& known : names) {
    if (to_lower(known) == to_lower(name->value)) return Sourced<std::string>{known, name->source};
  }
  const std::optional<std::string> near = closest_match(name->value, names);
  reject(name->source, " is \"", name->value, "\", which is not supported; use one of ", join(names),
         near ? concat(" (the nearest is ", *near, ")") : "");
}

}  // namespace shoal::config
