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

// Splits a template into tokens, ending with End. Drops comments and applies whitespace control, with
// trim_blocks and lstrip_blocks on. `line` is kept at the current line, for error messages.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace shoal::text::jinja
