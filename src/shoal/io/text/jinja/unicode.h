#pragma once

#include <string>
#include <string_view>

// Python's view of a string, a sequence of code points, over UTF-8.
namespace shoal::text::jinja {

// The bytes of the first or last code point; empty for empty text.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);

// Removes the first code point, and returns its bytes.
std::string_view take_character(std::string_view& text);

// Removes code points from the start for as long as they pass the test, and returns them.
template <typename Test>
std::string_view take_while(std::string_view& text, const Test& passes) {
  const std::string_view whole = text;
  while (!text.empty() && passes(first_character(text))) take_character(text);
  return whole.substr(0, whole.size() - text.size());
}

// All of the text if it has no more than `count` code points.
std::string_view first_characters(std::string_view text, size_t count);

// Removes the first line, and returns it. Any of Unicode's line breaks ends one.
std::string_view take_line(std::string_view& text, bool keep_end = false);

// -1 if the bytes are not UTF-8.
int code_point_of(std::string_view character);

size_t count_characters(std::string_view text);
bool is_space(std::string_view character);
bool is_printable(int code_point);
bool is_alphanumeric(int code_point);
inline bool is_in_word(int code_point) { return code_point == '_' || is_alphanumeric(code_point); }
bool is_in_identifier(int code_point, bool is_first);

std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_right(trim_left(text)); }

std::string upper_case(std::string_view text);
std::string lower_case(std::string_view text);
std::string folded_case(std::string_view text);
std::string capitalized(std::string_view text);

// Unlike std::string_view::find, this takes linear time on any input.
size_t find_text(std::string_view text, std::string_view wanted, size_t from = 0);

}  // namespace shoal::text::jinja
