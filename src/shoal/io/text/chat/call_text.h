#pragma once

#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "shoal/io/text/chat/tool_calls.h"

namespace shoal::text {

// Thrown when only more text can decide what comes next.
struct NeedsMoreText : std::exception {};

// The unread text of a block of calls, and the ways to read the values in it. A method throws NeedsMoreText
// rather than guess, and an InputError for malformed text. Those named `copy` append JSON to `out` as they
// go, so what they have written before either is final.
class CallText {
 public:
  CallText(const ToolCallFormat& format, std::string_view text, Ending ending)
      : format_(format), ending_(ending), rest_(text) {}

  std::string_view rest() const { return rest_; }
  bool has_stopped() const { return ending_ == Ending::Stop; }

  // These look past white space. An empty marker is always there.
  bool is_over() const;
  bool is_at(std::string_view marker) const;
  bool accept(std::string_view marker);
  void expect(std::string_view marker);

  std::string_view take(size_t count);
  std::string read_name();

  // Reads a text without quotes, and the marker that ends it.
  std::string_view read_key(std::string_view end);

  // Reads a string in double or single quotes.
  std::string read_quoted();

  // Keeps the model's own spacing, because some templates print the string that a client sends back.
  void copy_json(std::string& out);

  // For an object, and any value, in ArgumentSyntax::Literal or ArgumentSyntax::Keywords.
  void copy_members(std::string& out, Markers brackets, std::string_view assignment, int depth = 1);
  void copy_literal(std::string& out, int depth = 1);

  [[noreturn]] void run_out() const;

 private:
  std::string_view peek_word(size_t end) const;
  void copy_quoted(std::string& out);
  bool copy_string(std::string& out);

  const ToolCallFormat& format_;
  Ending ending_;
  std::string_view rest_;
};

std::string_view after_space(std::string_view text);

// Appends the inside of a JSON string. It works on bytes, so the text may end within a character.
void append_escaped(std::string& out, std::string_view text);

// Templates print a boolean or a null as JSON does or as Python does, and models follow them.
std::optional<Json> parse_bare_value(std::string_view text);

}  // namespace shoal::text
