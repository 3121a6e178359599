// The filters for HTML and URLs.

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/format.h"
#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

Value escape_filter(Call& call) { return escape(call.subject, call.budget); }

Value mark_safe(Call& call) { return paid(Value::markup(to_text(call.subject, call.budget)), call.budget); }

std::string without_tags(std::string_view rest) {
  std::string text;
  for (size_t start = rest.find('<'); start != rest.npos; start = rest.find('<')) {
    const bool is_comment = rest.substr(start).starts_with("<!--");
    const std::string_view closer = is_comment ? "-->" : ">";
    const size_t end = find_text(rest, closer, is_comment ? start + 4 : start);
    if (end == rest.npos) break;
    text += rest.substr(0, start);
    rest.remove_prefix(end + closer.size());
  }
  return text.append(rest);
}

// The text of the HTML entity "&name;".
std::string entity_named(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kEntities[] = {
      {"amp", "&"}, {"lt", "<"}, {"gt", ">"}, {"quot", "\""}, {"apos", "'"}, {"nbsp", "\u00A0"}};
  for (const auto& [candidate, text] : kEntities) {
    if (candidate == name) return std::string(text);
  }
  if (name.starts_with('#')) {
    const bool is_hexadecimal = name.starts_with("#x") || name.starts_with("#X");
    const auto code = parse_integer(name.substr(is_hexadecimal ? 2 : 1), is_hexadecimal ? 16 : 10);
    std::string text = code ? character_with_code(code->as_integer()) : "";
    if (code && (is_space(text) || is_printable(code_point_of(text)))) return text;
  }
  unsupported("'striptags' with the entity &", name, ";");
}

Value striptags(Call& call) {
  const Value bare = without_tags(to_text(call.subject, call.budget));
  const Value words = invoke_string_method("split", bare, {}, call.runtime);
  const Value spaced = invoke_string_method("join", " ", {words}, call.runtime);
  const auto is_in_name = [](std::string_view next) {
    return next == "#" || is_alphanumeric(code_point_of(next));
  };
  call.budget.spend(spaced.extent());
  std::string text;
  for (std::string_view rest = spaced.as_string(); !rest.empty();) {
    const std::string_view character = take_character(rest);
    const std::string_view name = character == "&" ? take_while(rest, is_in_name) : "";
    if (!name.empty() && rest.starts_with(';')) {
      text += entity_named(name);
      rest.remove_prefix(1);
    } else {
      text.append(character).append(name);
    }
  }
  return paid(std::move(text), call.budget);
}

Value xmlattr(Call& call) {
  std::string text;
  for (const Value& pair : pairs_of(call.subject, call.budget)) {
    const Value& value = pair.sequence()->items[1];
    if (value.is<Value::None>() || value.is<Value::Undefined>()) continue;
    const Value& name = pair.sequence()->items[0];
    require(name.as_string().find_first_of(" \t\n\r\f\v/>=") == std::string::npos, "'", name.as_string(),
            "' is not the name of an attribute");
    if (!text.empty() || call.flag(0, true)) text += ' ';
    print(escape(name, call.budget), text, call.budget);
    print(escape(value, call.budget), text += "=\"", call.budget);
    text += '"';
  }
  return paid(call.runtime.autoescape ? Value::markup(std::move(text)) : std::move(text), call.budget);
}

void append_url_quoted(const Value& value, bool in_query, std::string& out, Budget& budget) {
  const std::string text = to_text(value, budget);
  budget.spend(text.size());
  const std::string_view plain = in_query ? "_.-~" : "_.-~/";
  for (const unsigned char byte : text) {
    if ((byte < 0x80 && is_alphanumeric(byte)) || plain.find(static_cast<char>(byte)) != plain.npos) {
      out += static_cast<char>(byte);
    } else if (in_query && byte == ' ') {
      out += '+';
    } else {
      out += {'%', "0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16]};
    }
  }
}

Value urlencode(Call& call) {
  const Value& value = call.subject;
  std::string text;
  if (value.string() || !value.is_iterable()) {
    append_url_quoted(value, /*in_query=*/false, text, call.budget);
    return paid(std::move(text), call.budget);
  }
  for (const Value& pair : value.mapping() ? pairs_of(value, call.budget) : iterate(value, call.budget)) {
    const Items parts = iterate(pair, call.budget);
    require(parts.size() == 2, "'urlencode' takes text, a mapping or pairs");
    append_url_quoted(parts[0], /*in_query=*/true, text += text.empty() ? "" : "&", call.budget);
    append_url_quoted(parts[1], /*in_query=*/true, text += '=', call.budget);
  }
  return paid(std::move(text), call.budget);
}

constexpr Builtin kHtmlFilters[] = {
    {"e", escape_filter},
    {"escape", escape_filter},
    {"forceescape", [](Call& call) { return escape(to_text(call.subject, call.budget), call.budget); }},
    {"safe", mark_safe},
    {"striptags", striptags},
    {"urlencode", urlencode},
    {"urlize", urlize, {"trim_url_limit", "nofollow", "target", "rel", "extra_schemes"}},
    {"xmlattr", xmlattr, {"autospace"}},
};

}  // namespace

Table html_filters() { return kHtmlFilters; }

}  // namespace shoal::text::jinja
