#include "shoal/text/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "shoal/base/encoding.h"
#include "shoal/text/tokenizer/unicode.h"

namespace shoal::text::jinja {
namespace {

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

std::string change_case(std::string_view text, bool to_upper) {
  std::string changed;
  while (!text.empty()) {
    const std::string_view character = first_character(text);
    text.remove_prefix(character.size());
    const int code_point = code_point_of(character);
    if (code_point < 0) {
      changed += character;
    } else if (to_upper && character == "ß") {
      changed += "SS";
    } else {
      append_utf8(changed, to_upper ? utf8proc_toupper(code_point) : utf8proc_tolower(code_point));
    }
  }
  return changed;
}

}  // namespace

std::string_view first_character(std::string_view text) {
  size_t size = 1;
  while (size < text.size() && is_continuation(text[size])) ++size;
  return text.substr(0, size);
}

std::string_view last_character(std::string_view text) {
  if (text.empty()) return text;
  size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return text.substr(start);
}

int code_point_of(std::string_view character) {
  if (character.empty()) return -1;
  const Character decoded = character_at(character, 0);
  return decoded.valid && decoded.length == character.size() ? static_cast<int>(decoded.code_point) : -1;
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

bool is_space(std::string_view character) {
  const int code = code_point_of(character);
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  const utf8proc_category_t category = utf8proc_category(code);
  return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_printable(int code_point) {
  // Separators and the control categories come last in the enumeration.
  const utf8proc_category_t category = utf8proc_category(code_point);
  return code_point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string_view trim_left(std::string_view text) {
  while (is_space(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view trim_right(std::string_view text) {
  while (is_space(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

std::string upper_case(std::string_view text) { return change_case(text, true); }

std::string lower_case(std::string_view text) { return change_case(text, false); }

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (wanted.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

}  // namespace shoal::text::jinja
