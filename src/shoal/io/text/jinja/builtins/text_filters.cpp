// The filters that make or reshape text.

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/format.h"
#include "shoal/io/text/jinja/operators.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

// Many filters are a method of the subject's text.
Value through_method(Call& call, std::string_view name, Items arguments = {}) {
  return invoke_string_method(name, stringify(call.subject, call.budget), std::move(arguments), call.runtime);
}

Value replace_filter(Call& call) {
  const bool escapes =
      call.runtime.autoescape && (call.subject.is_markup() || call[0].is_markup() || call[1].is_markup());
  const Value text = escapes ? escape(call.subject, call.budget) : to_text(call.subject, call.budget);
  Items arguments = {stringify(call[0], call.budget), stringify(call[1], call.budget), call.value_or_none(2)};
  return invoke_string_method("replace", text, std::move(arguments), call.runtime);
}

Value format_filter(Call& call) {
  const auto& [positional, named] = call.rest;
  require(positional.empty() || named.empty(),
          "'format' takes arguments with names or without, but not both");
  return format_percent(stringify(call.subject, call.budget),
                        named.empty() ? Value(positional, Flavor::Tuple) : Value(named), call.budget);
}

// An indentation is given as text, or as a number of spaces.
std::string indentation_of(const Value& width, Budget& budget) {
  return to_text(width.string() ? width : operate(Operator::Multiply, " ", width, budget), budget);
}

Value indent(Call& call) {
  const std::string indentation = indentation_of(call.bound[0].value_or(int64_t{4}), call.budget);
  const std::string lines = std::string(call.characters()) + '\n';
  std::string_view rest = lines;
  std::string text = call.flag(1) ? indentation : "";
  for (text += take_line(rest); !rest.empty(); require_text_fits(text.size())) {
    const std::string_view line = take_line(rest);
    text += '\n';
    if (call.flag(2) || !line.empty()) text.append(indentation).append(line);
  }
  return call.result(text);
}

// Unlike the method of this name, the filter starts a word only after a space, a hyphen or an opening
// bracket.
Value title_filter(Call& call) {
  const std::string whole = to_text(call.subject, call.budget);
  call.budget.spend(whole.size());
  const auto separates = [](std::string_view character) {
    return is_space(character) || std::string_view("-({[<").find(character[0]) != std::string::npos;
  };
  std::string text;
  for (std::string_view rest = whole; !rest.empty();) {
    const std::string_view first = take_character(rest);
    const std::string_view others =
        take_while(rest, [&](std::string_view next) { return separates(next) == separates(first); });
    text += separates(first) ? std::string(first).append(others) : upper_case(first) + lower_case(others);
  }
  return paid(std::move(text), call.budget);
}

Value truncate(Call& call) {
  const int64_t length = call.integer_or(0, 255);
  const Value end = call.bound[2].value_or("...");
  const auto end_size = static_cast<int64_t>(count_characters(end.as_string()));
  const int64_t leeway = call.integer_or(3, 5);
  require(length >= end_size && leeway >= 0,
          "'truncate' needs a length that holds its end, and no negative leeway");
  call.budget.scan(end.extent());
  if (length_of(call).as_integer() - length <= leeway) return call.subject;
  std::string_view kept = first_characters(call.subject.as_string(), length - end_size);
  if (!call.flag(1)) kept = kept.substr(0, kept.rfind(' '));
  return operate(Operator::Add, call.result(kept), end, call.budget);
}

Value wordcount(Call& call) {
  const std::string text = to_text(call.subject, call.budget);
  call.budget.spend(text.size());
  int64_t count = 0;
  for (std::string_view rest = text; !rest.empty(); take_character(rest)) {
    if (!take_while(rest, [](std::string_view next) { return is_in_word(code_point_of(next)); }).empty())
      ++count;
  }
  return count;
}

// This is the filter of transformers, which has the arguments of Python's json.dumps and escapes no HTML.
Value tojson(Call& call) {
  JsonStyle style{.ensure_ascii = call.flag(0), .sort_keys = call.flag(3)};
  if (call.has(1)) {
    style.indent = indentation_of(call[1], call.budget);
    style.item_separator = ",";
  }
  if (call.has(2)) {
    const Items separators = iterate(call[2], call.budget);
    require(separators.size() == 2, "'tojson' takes two separators");
    style.item_separator = separators[0].as_string();
    style.key_separator = separators[1].as_string();
  }
  call.budget.scan(style.item_separator.size() + style.key_separator.size());
  return paid(to_json(call.subject, style, call.budget), call.budget);
}

constexpr Builtin kTextFilters[] = {
    {"capitalize", [](Call& call) { return through_method(call, "capitalize"); }},
    {"center",
     [](Call& call) { return through_method(call, "center", {call.integer_or(0, 80)}); },
     {"width"}},
    {"format", format_filter, {}, 0, true},
    {"indent", indent, {"width", "first", "blank"}},
    {"lower", [](Call& call) { return through_method(call, "lower"); }},
    {"pprint", pretty_print},
    {"replace", replace_filter, {"old", "new", "count"}, 2},
    {"string", [](Call& call) { return stringify(call.subject, call.budget); }},
    {"title", title_filter},
    {"tojson", tojson, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", [](Call& call) { return through_method(call, "strip", {call.value_or_none(0)}); }, {"chars"}},
    {"truncate", truncate, {"length", "killwords", "end", "leeway"}},
    {"upper", [](Call& call) { return through_method(call, "upper"); }},
    {"wordcount", wordcount},
    {"wordwrap", word_wrap, {"width", "break_long_words", "wrapstring", "break_on_hyphens"}},
};

}  // namespace

Table text_filters() { return kTextFilters; }

}  // namespace shoal::text::jinja
