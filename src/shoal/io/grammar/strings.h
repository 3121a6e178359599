#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shoal/io/grammar/rules.h"

// Expressions for regular expressions and for JSON's strings.
namespace shoal::grammar {

// A range of counts, such as a string's characters or an array's items.
struct Counts {
  int64_t least = 0;
  std::optional<int64_t> most;

  bool contains(int64_t count) const { return count >= least && count <= most.value_or(count); }
};

// The texts that the pattern matches as a whole.
std::string text_matching(std::string_view pattern);

// These two include the quotes. As in JSON Schema, a pattern without anchors may match a part of the string.
std::string json_string(Counts length, Rules& rules);
std::string json_string_matching(std::string_view pattern, Counts length);

// A pattern for the usual spellings of a "format". It is empty for one that is only an annotation.
std::string pattern_of_format(std::string_view format, Counts length);

}  // namespace shoal::grammar
