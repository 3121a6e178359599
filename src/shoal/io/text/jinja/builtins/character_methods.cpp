// The methods that classify and change each character of a string.

#include <unicode/uchar.h>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/format.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

bool is_cased(std::string_view character) {
  return u_hasBinaryProperty(code_point_of(character), UCHAR_CASED);
}

template <std::string Change(std::string_view)>
Value recase(Call& call) {
  return call.result(Change(call.characters()));
}

// Each run of cased characters is a word.
std::string title_case(std::string_view rest) {
  std::string text;
  while (!rest.empty()) {
    text += take_while(rest, [](std::string_view next) { return !is_cased(next); });
    text += capitalized(take_while(rest, is_cased));
  }
  return text;
}

std::string swapped_case(std::string_view rest) {
  const auto is_upper = [](std::string_view next) { return u_isUUppercase(code_point_of(next)); };
  std::string text;
  while (!rest.empty()) {
    text += lower_case(take_while(rest, is_upper));
    const std::string_view next = take_character(rest);
    text += u_isULowercase(code_point_of(next)) ? upper_case(next) : std::string(next);
  }
  return text;
}

template <auto Passes, bool IfEmpty = false>
Value all_are(Call& call) {
  std::string_view rest = call.characters();
  if (rest.empty()) return IfEmpty;
  take_while(rest, [](std::string_view next) { return Passes(code_point_of(next)); });
  return rest.empty();
}

bool is_ascii(int code) { return code < 0x80; }
bool is_numeric(int code) { return u_getIntPropertyValue(code, UCHAR_NUMERIC_TYPE) != U_NT_NONE; }
bool is_any_digit(int code) {
  return u_isdigit(code) || u_getIntPropertyValue(code, UCHAR_NUMERIC_TYPE) == U_NT_DIGIT;
}

Value is_all_space(Call& call) { return call.subject.truthy() && trim_left(call.characters()).empty(); }

Value is_identifier(Call& call) {
  std::string_view rest = call.characters();
  if (!is_in_identifier(code_point_of(take_character(rest)), /*is_first=*/true)) return false;
  take_while(rest,
             [](std::string_view next) { return is_in_identifier(code_point_of(next), /*is_first=*/false); });
  return rest.empty();
}

enum class Case { Lower, Upper, Title };

// There must be a cased character, and none of the wrong case.
template <Case Wanted>
Value is_in_case(Call& call) {
  bool has_cased = false;
  bool follows_cased = false;
  for (std::string_view rest = call.characters(); !rest.empty();) {
    const std::string_view character = take_character(rest);
    const bool starts_word = !std::exchange(follows_cased, is_cased(character));
    if (!follows_cased) continue;
    const int code = code_point_of(character);
    const bool is_lower = u_isULowercase(code);
    const bool is_right = Wanted == Case::Lower
                              ? is_lower
                              : (Wanted == Case::Upper ? u_isUUppercase(code) != 0 : is_lower != starts_word);
    if (!is_right) return false;
    has_cased = true;
  }
  return has_cased;
}

Value code_of(const Value& character) {
  if (!character.string()) return character.as_integer();
  require(code_point_of(*character.string()) >= 0,
          "a table for 'translate' has single characters as its keys");
  return int64_t{code_point_of(*character.string())};
}

Value maketrans(Call& call) {
  Entries table;
  if (call[0].mapping()) {
    for (const auto& [from, to] : call[0].mapping()->entries)
      set_entry(table, code_of(from), to, call.budget);
  } else {
    const Items from = iterate(call[0], call.budget);
    const Items to = iterate(call.text_or(1, ""), call.budget);
    require(from.size() == to.size(), "'maketrans' takes two strings of the same length");
    for (size_t at = 0; at < from.size(); ++at)
      set_entry(table, code_of(from[at]), code_of(to[at]), call.budget);
    for (const Value& dropped : iterate(call.text_or(2, ""), call.budget)) {
      set_entry(table, code_of(dropped), Value::None{}, call.budget);
    }
  }
  return paid(std::move(table), call.budget);
}

Value translate(Call& call) {
  const Entries& table = call[0].as_entries();
  std::string text;
  for (std::string_view rest = call.characters(); !rest.empty();) {
    const std::string_view character = take_character(rest);
    const Value* found = find_entry(table, int64_t{code_point_of(character)}, call.budget);
    if (!found) {
      text += character;
    } else if (!found->is<Value::None>()) {
      print(found->string() ? *found : character_with_code(found->as_integer()), text, call.budget);
    }
  }
  return call.result(text);
}

constexpr Builtin kCharacterMethods[] = {
    {"capitalize", recase<capitalized>},
    {"casefold", recase<folded_case>},
    {"encode", encode_text, {"encoding", "errors"}},
    {"isalnum", all_are<is_alphanumeric>},
    {"isalpha", all_are<u_isalpha>},
    {"isascii", all_are<is_ascii, true>},
    {"isdecimal", all_are<u_isdigit>},
    {"isdigit", all_are<is_any_digit>},
    {"isidentifier", is_identifier},
    {"islower", is_in_case<Case::Lower>},
    {"isnumeric", all_are<is_numeric>},
    {"isprintable", all_are<is_printable, true>},
    {"isspace", is_all_space},
    {"istitle", is_in_case<Case::Title>},
    {"isupper", is_in_case<Case::Upper>},
    {"lower", recase<lower_case>},
    {"maketrans", maketrans, {"x", "y", "z"}, 1},
    {"swapcase", recase<swapped_case>},
    {"title", recase<title_case>},
    {"translate", translate, {"table"}, 1},
    {"upper", recase<upper_case>},
};

}  // namespace

Table character_methods() { return kCharacterMethods; }

}  // namespace shoal::text::jinja
