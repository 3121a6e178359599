#include "shoal/io/grammar/format.h"

#include <utility>

namespace shoal::grammar {

using Kind = Format::Kind;

Format literal(std::string text) { return {.kind = Kind::Text, .source = std::move(text)}; }

Format markup(std::string text) { return {.kind = Kind::Markup, .source = std::move(text)}; }

Format any_text(const std::vector<std::string>& excluded) {
  Format format{.kind = Kind::AnyText};
  for (const std::string& marker : excluded) format.parts.push_back(literal(marker));
  return format;
}

Format whitespace() { return {.kind = Kind::Whitespace}; }

Format json_schema(Json schema, std::string name) {
  return json_schema(std::make_shared<const Json>(std::move(schema)), std::move(name), "");
}

Format json_schema(std::shared_ptr<const Json> schema, std::string name, std::string pointer) {
  return {.kind = Kind::JsonSchema,
          .source = std::move(pointer),
          .schema = std::move(schema),
          .name = std::move(name)};
}

Format json_object() { return json_schema({{"type", "object"}}, "a JSON object"); }

Format regex(std::string pattern, std::string name) {
  return {.kind = Kind::Regex, .source = std::move(pattern), .name = std::move(name)};
}

Format ebnf(std::string rules, std::string name) {
  return {.kind = Kind::Ebnf, .source = std::move(rules), .name = std::move(name)};
}

Format choices(const std::vector<std::string>& texts, std::string name) {
  Format format{.kind = Kind::OneOf, .name = std::move(name)};
  for (const std::string& text : texts) format.parts.push_back(literal(text));
  return format;
}

Format sequence(std::vector<Format> parts) { return {.kind = Kind::Sequence, .parts = std::move(parts)}; }

Format one_of(std::vector<Format> alternatives) {
  return {.kind = Kind::OneOf, .parts = std::move(alternatives)};
}

Format repeat(Format part, int least, std::optional<int> most) {
  Format format{.kind = Kind::Repeat, .least = least, .most = most};
  format.parts.push_back(std::move(part));
  return format;
}

}  // namespace shoal::grammar
