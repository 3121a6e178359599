#include "shoal/io/text/jinja/unicode.h"

#include <unicode/bytestream.h>
#include <unicode/casemap.h>
#include <unicode/stringoptions.h>
#include <unicode/uchar.h>

#include <algorithm>
#include <cstring>

#include "shoal/core/error.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::text::jinja {
namespace {

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// Calls one of ICU's case mappings with the arguments that come before the text. The locale "" has the rules
// of no particular language.
template <typename Mapping, typename... Options>
std::string change_case(std::string_view text, Mapping mapping, Options... options) {
  std::string changed;
  icu::StringByteSink<std::string> sink(&changed);
  UErrorCode status = U_ZERO_ERROR;
  mapping(options..., icu::StringPiece(text), sink, nullptr, status);
  ensure(U_SUCCESS(status), "ICU cannot change a text's case: ", u_errorName(status));
  return changed;
}

// The overloads that write to a sink.
using Sink = icu::ByteSink;
using LocalMapping = void (*)(const char*, uint32_t, icu::StringPiece, Sink&, icu::Edits*, UErrorCode&);
using Folding = void (*)(uint32_t, icu::StringPiece, Sink&, icu::Edits*, UErrorCode&);
using Titling = void (*)(const char*, uint32_t, icu::BreakIterator*, icu::StringPiece, Sink&, icu::Edits*,
                         UErrorCode&);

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

std::string_view take_character(std::string_view& text) {
  const std::string_view character = first_character(text);
  text.remove_prefix(character.size());
  return character;
}

std::string_view first_characters(std::string_view text, size_t count) {
  std::string_view rest = text;
  for (; count > 0 && !rest.empty(); --count) take_character(rest);
  return text.substr(0, text.size() - rest.size());
}

std::string_view take_line(std::string_view& text, bool keep_end) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  const std::string_view whole = text;
  size_t size = 0;
  while (!text.empty()) {
    const std::string_view character = take_character(text);
    if (character == "\r" && text.starts_with('\n')) text.remove_prefix(1);
    if (kBreaks.find(code_point_of(character)) != kBreaks.npos) break;
    size += character.size();
  }
  return whole.substr(0, keep_end ? whole.size() - text.size() : size);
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
  return u_isUWhiteSpace(code);
}

bool is_printable(int code_point) {
  return code_point == ' ' || (U_GET_GC_MASK(code_point) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0;
}

bool is_alphanumeric(int code_point) {
  return u_isalpha(code_point) || u_getIntPropertyValue(code_point, UCHAR_NUMERIC_TYPE) != U_NT_NONE;
}

bool is_in_identifier(int code_point, bool is_first) {
  return code_point == '_' ||
         u_hasBinaryProperty(code_point, is_first ? UCHAR_XID_START : UCHAR_XID_CONTINUE);
}

std::string_view trim_left(std::string_view text) {
  while (is_space(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view trim_right(std::string_view text) {
  while (is_space(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

std::string upper_case(std::string_view text) {
  return change_case<LocalMapping>(text, icu::CaseMap::utf8ToUpper, "", 0);
}

std::string lower_case(std::string_view text) {
  return change_case<LocalMapping>(text, icu::CaseMap::utf8ToLower, "", 0);
}

std::string folded_case(std::string_view text) {
  return change_case<Folding>(text, icu::CaseMap::utf8Fold, 0);
}

std::string capitalized(std::string_view text) {
  return change_case<Titling>(text, icu::CaseMap::utf8ToTitle, "",
                              U_TITLECASE_WHOLE_STRING | U_TITLECASE_NO_BREAK_ADJUSTMENT, nullptr);
}

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (wanted.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

}  // namespace shoal::text::jinja
