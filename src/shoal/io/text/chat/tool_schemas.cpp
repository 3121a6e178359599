#include "shoal/io/text/chat/tool_schemas.h"

#include <algorithm>

namespace shoal::text {
namespace {

const Json kAbsent;

constexpr size_t kMostSchemas = 256, kMostReferences = 8;  // References may form a cycle.

bool has_marker(std::string_view text, const ToolCallFormat& format) {
  return text.find(format.value.end) != std::string_view::npos ||
         text.find(format.value_opener()) != std::string_view::npos;
}

// Adds the values of a schema that has no alternatives. Returns false unless they are plain.
bool add_plain_strings(const Json& schema, const ToolCallFormat& format, PlainStrings& strings) {
  const Json& types = member(schema, "type");
  const auto has_type = [&](const char* type) {
    return types.is_null() || std::find(types.begin(), types.end(), type) != types.end();
  };
  const auto add = [&](const Json& value) {
    if (value.is_null()) {
      strings.allows_null |= has_type("null");
      return true;
    }
    if (!value.is_string() || !has_type("string")) return false;
    return !has_marker(strings.choices.emplace_back(value.get_ref<const std::string&>()), format);
  };
  if (schema.contains("const")) return !find_other_keyword(schema, {"type", "const"}) && add(schema["const"]);
  if (find_other_keyword(schema, {"type", "enum"})) return false;
  if (const Json& values = member(schema, "enum"); !values.is_null()) {
    return values.is_array() && std::all_of(values.begin(), values.end(), add);
  }
  strings.allows_any |= has_type("string");
  strings.allows_null |= has_type("null");
  return !types.empty() && std::all_of(types.begin(), types.end(),
                                       [](const Json& type) { return type == "string" || type == "null"; });
}

}  // namespace

const Json& member(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

std::vector<std::string_view> tool_names(const Json& tools) {
  std::vector<std::string_view> names;
  for (const Json& tool : tools) {
    const Json& name = member(member(tool, "function"), "name");
    if (name.is_string()) names.emplace_back(name.get_ref<const std::string&>());
  }
  return names;
}

const Json& find_function(const Json& tools, std::string_view name) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    const Json& own = member(function, "name");
    if (own.is_string() && own.get_ref<const std::string&>() == name) return function;
  }
  return kAbsent;
}

std::string schema_type_of(const Json& value) {
  return value.is_number() || verbatim_number(value) ? "number" : value.type_name();
}

std::set<std::string> types_of(const Json& parameters, std::string_view name) {
  std::set<std::string> types;
  std::vector<const Json*> schemas = {&member(member(parameters, "properties"), name)};
  for (size_t next = 0; next < std::min(schemas.size(), kMostSchemas); ++next) {
    const Json& schema = *schemas[next];
    for (const Json& type : member(schema, "type")) {  // A loop over a lone value yields that value.
      if (!type.is_string()) continue;
      const std::string spelling = type;  // Many data sets write Python's "str".
      types.insert(spelling == "integer" ? "number" : spelling.starts_with("str") ? "string" : spelling);
    }
    for (const Json& value : member(schema, "enum")) types.insert(schema_type_of(value));
    if (schema.contains("const")) types.insert(schema_type_of(schema["const"]));
    if (member(schema, "nullable") == true) types.insert("null");
    for (const char* list : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& other : member(schema, list)) {
        if (schemas.size() < kMostSchemas) schemas.push_back(&other);
      }
    }
    if (const Json& reference = member(schema, "$ref"); reference.is_string()) {
      const std::string_view path = reference.get_ref<const std::string&>();
      for (const char* section : {"$defs", "definitions"}) {
        schemas.push_back(&member(member(parameters, section), path.substr(path.rfind('/') + 1)));
      }
    }
  }
  return types;
}

std::optional<std::string> find_other_keyword(const Json& schema,
                                              std::initializer_list<std::string_view> known) {
  constexpr std::string_view kLabels[] = {"title",    "description", "default",    "examples",
                                          "readOnly", "writeOnly",   "$schema",    "deprecated",
                                          "$comment", "$defs",       "definitions"};
  if (!schema.is_object()) return std::nullopt;
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
    if (std::ranges::count(known, keyword) + std::ranges::count(kLabels, keyword) == 0) return keyword;
  }
  return std::nullopt;
}

Json::json_pointer follow_references(const Json& parameters, Json::json_pointer pointer) {
  for (size_t count = 0; count < kMostReferences; ++count) {
    const Json& schema = parameters.at(pointer);
    const Json& reference = member(schema, "$ref");
    if (!reference.is_string() || find_other_keyword(schema, {"$ref"})) break;
    const auto& path = reference.get_ref<const std::string&>();
    if (!path.starts_with('#')) break;
    try {
      Json::json_pointer target(path.substr(1));
      if (!parameters.at(target).is_object()) break;
      pointer = std::move(target);
    } catch (const Json::exception&) {
      break;  // The grammar's compiler reports a reference that leads nowhere.
    }
  }
  return pointer;
}

std::optional<PlainStrings> find_plain_strings(const Json& parameters, const Json::json_pointer& pointer,
                                               const ToolCallFormat& format) {
  PlainStrings strings;
  std::vector<Json::json_pointer> parts = {pointer};
  for (size_t next = 0; next < parts.size(); ++next) {
    const Json::json_pointer part = follow_references(parameters, parts[next]);
    const Json& schema = parameters.at(part);
    const Json& alternatives = member(schema, "anyOf");
    if (alternatives.is_array() && !find_other_keyword(schema, {"anyOf"})) {
      if (parts.size() + alternatives.size() > kMostSchemas) return std::nullopt;
      for (size_t index = 0; index < alternatives.size(); ++index) parts.push_back(part / "anyOf" / index);
    } else if (!add_plain_strings(schema, format, strings)) {
      return std::nullopt;
    }
  }
  return strings.allows_any || !strings.choices.empty() ? std::optional(std::move(strings)) : std::nullopt;
}

}  // namespace shoal::text
