#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shoal::text::jinja {

struct Token {
  enum class Kind { Text, OutputOpen, BlockOpen, Close, Name, String, Integer, Real, Symbol, End };

  Kind kind;
  std::string text;  // Of a string, its value.
  int line;
};

// Drops comments and applies all whitespace control, with trim_blocks and lstrip_blocks on. The last token
// is End. `line` follows the work, so that the caller can say where an error arose.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace shoal::text::jinja
