#include "shoal/frontends/serve/constraint.h"

#include <algorithm>

#include "shoal/io/text/chat/tool_schemas.h"

namespace shoal::serve {
namespace {

enum class AnswerKind { Schema, Object, Choice, Regex, Grammar };

struct AnswerField {
  const char* name;
  AnswerKind kind;
};

constexpr AnswerField kAnswerFields[] = {
    {"guided_json", AnswerKind::Schema}, {"guided_choice", AnswerKind::Choice},
    {"guided_regex", AnswerKind::Regex}, {"guided_grammar", AnswerKind::Grammar},
    {"json_schema", AnswerKind::Schema}, {"regex", AnswerKind::Regex},
    {"grammar", AnswerKind::Grammar},    {"ebnf", AnswerKind::Grammar}};

constexpr AnswerField kStructuredOutputs[] = {{"json", AnswerKind::Schema},
                                              {"json_object", AnswerKind::Object},
                                              {"choice", AnswerKind::Choice},
                                              {"regex", AnswerKind::Regex},
                                              {"grammar", AnswerKind::Grammar}};

std::string quoted_name(const char* field) { return concat('"', field, '"'); }

// Clients send these for a field that they do not use.
bool asks_for_nothing(const Json& value) {
  return value.is_null() || value == false || value == "" || value == Json::array();
}

grammar::Format format_of(AnswerKind kind, const Json& value, const char* field) {
  const std::string name = quoted_name(field);
  const auto expect = [&](bool holds, std::string_view why) {
    if (!holds) refuse_value(field, value, why);
  };
  switch (kind) {
    case AnswerKind::Schema:
      expect(value.is_object() || value.is_string(), "a JSON schema must be an object, or a string with one");
      return grammar::json_schema(
          value.is_object() ? value : parse_json(value.get_ref<const std::string&>(), name, kBodyLimits),
          name);
    case AnswerKind::Object:
      expect(value == true, R"("json_object" must be true or false)");
      return grammar::json_object();
    case AnswerKind::Choice:
      expect(value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(&Json::is_string)),
             "the choices must be a list of strings");
      return grammar::choices(value.get<std::vector<std::string>>(), name);
    case AnswerKind::Regex:
      expect(value.is_string(), "a regular expression must be a string");
      return grammar::regex(value.get<std::string>(), name);
    case AnswerKind::Grammar:
      expect(value.is_string(), "a grammar must be a string");
      return grammar::ebnf(value.get<std::string>(), name);
  }
  fail("an answer's format has no known kind");
}

// A schema is enforced whether or not it is "strict".
std::optional<grammar::Format> read_response_format(const Json& given, const char* field) {
  const Json& type = text::member(given, "type");
  if (given.is_null() || type == "text" || given == Json::object()) return std::nullopt;
  if (type == "json_object") return grammar::json_object();
  if (type != "json_schema")
    refuse_value(field, given, R"(its "type" must be text, json_object or json_schema)");
  const Json& schema = text::member(text::member(given, "json_schema"), "schema");
  if (!schema.is_object()) refuse_value(field, given, R"(it needs a "schema" in its "json_schema")");
  return grammar::json_schema(schema, quoted_name(field));
}

void check_structured_outputs(const Json& given, const char* field) {
  if (!given.is_object()) refuse_value(field, given, R"(it must be an object, as in {"choice": ["a", "b"]})");
  for (const auto& [key, value] : given.get_ref<const Json::object_t&>()) {
    const auto is_key = [&name = key](const AnswerField& known) { return name == known.name; };
    // These two ask for what happens anyway.
    if (key == "disable_fallback" || key == "disable_additional_properties") continue;
    if (!asks_for_nothing(value) && std::ranges::none_of(kStructuredOutputs, is_key)) {
      refuse_value(field, given, concat(excerpt(key), " is not supported; leave it out"));
    }
  }
}

}  // namespace

std::optional<AnswerFormat> read_answer_format(const Json& response_format, const char* field,
                                               const Body& body) {
  std::optional<AnswerFormat> answer;
  if (auto format = read_response_format(response_format, field)) answer = {std::move(*format), field};
  const auto read = [&](AnswerKind kind, const Json& value, const char* name) {
    if (asks_for_nothing(value)) return;
    if (answer) {
      refuse_value(name, value,
                   concat('"', answer->field, "\" already gives the answer a format; give only one"));
    }
    answer = {format_of(kind, value, name), name};
  };
  for (const auto& [name, kind] : kAnswerFields) read(kind, text::member(body.json(), name), name);
  constexpr const char* kOutputs = "structured_outputs";
  if (const Json* outputs = body.find(kOutputs)) {
    check_structured_outputs(*outputs, kOutputs);
    for (const auto& [name, kind] : kStructuredOutputs) read(kind, text::member(*outputs, name), kOutputs);
  }
  return answer;
}

grammar::GrammarPtr compile_format(const ServedModel& model, std::initializer_list<const char*> fields,
                                   const std::function<void()>& poll, std::string_view cache_salt,
                                   const std::function<grammar::Format()>& describe) {
  try {
    return model.engine.grammars.compile(describe(), poll, cache_salt);
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    const auto* named = std::ranges::find_if(
        fields, [&](const char* field) { return message.starts_with(quoted_name(field)); });
    throw ApiError(400, error.what(), named != fields.end() ? *named : *fields.begin());
  }
}

}  // namespace shoal::serve
