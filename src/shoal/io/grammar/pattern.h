#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

// Parses regular expressions. Where the dialects of JavaScript, Python and Rust differ, as on which
// characters
// \w matches, the result matches only what all of them do. What it cannot express is an InputError.
namespace shoal::grammar {

struct CodeRange {
  char32_t first, last;
};

// Sorted, and no two overlap or touch.
using CharacterSet = std::vector<CodeRange>;

CharacterSet complement(const CharacterSet& set);
CharacterSet without(const CharacterSet& set, const CharacterSet& removed);

struct Term;

// One alternative of a pattern or a group.
struct Branch {
  std::vector<Term> terms;
  bool anchors_start = false, anchors_end = false;  // It has ^ or $, perhaps within a group.
};

// One character from a set, or a group, repeated.
struct Term {
  CharacterSet characters;
  std::vector<Branch> group;  // Empty for a character.
  int64_t least = 1;
  std::optional<int64_t> most = 1;
};

std::vector<Branch> parse_pattern(std::string_view pattern);

}  // namespace shoal::grammar
