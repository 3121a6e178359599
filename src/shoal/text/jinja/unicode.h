#pragma once

#include <string>
#include <string_view>

// Python's view of a string, a sequence of code points, over UTF-8.
namespace shoal::text::jinja {

// The bytes of the first or last code point; empty for empty text.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);

// -1 if the bytes are not UTF-8.
int code_point_of(std::string_view character);

size_t count_characters(std::string_view text);
bool is_space(std::string_view character);
bool is_printable(int code_point);

std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_right(trim_left(text)); }

std::string upper_case(std::string_view text);
std::string lower_case(std::string_view text);

// Unlike std::string_view::find, this takes linear time on any input.
size_t find_text(std::string_view text, std::string_view wanted, size_t from = 0);

}  // namespace shoal::text::jinja
