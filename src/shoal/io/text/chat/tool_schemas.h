#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/io/text/chat/formats.h"

// What the schemas of a request's tools say about how arguments are written. `tools` are in OpenAI's form.
namespace shoal::text {

// Returns null if the value is not an object, or lacks the key.
const Json& member(const Json& object, std::string_view key);

// The views point into `tools`.
std::vector<std::string_view> tool_names(const Json& tools);

// Returns the "function" of the first tool with that name, or null.
const Json& find_function(const Json& tools, std::string_view name);

// Returns the name of the value's type in a schema, except that an integer is a "number".
std::string schema_type_of(const Json& value);

// Returns the JSON types that one of a tool's parameters may have, or none if its schema does not say.
std::set<std::string> types_of(const Json& parameters, std::string_view name);

// Returns a keyword of the schema that restricts its instances and is not among the `known`.
std::optional<std::string> find_other_keyword(const Json& schema,
                                              std::initializer_list<std::string_view> known);

// Follows a part of `parameters` that is nothing but a "$ref" to the part that it names.
Json::json_pointer follow_references(const Json& parameters, Json::json_pointer pointer);

// The values of a schema that allows only strings and null, and says no more of a string than to list it.
struct PlainStrings {
  bool allows_any = false;
  std::vector<std::string_view> choices;  // They point into the schema.
  bool allows_null = false;
};

// Under a grammar, a format that does not escape its strings writes only such values in its own way, and all
// others as JSON. Otherwise a value could be read back as another type, or be ended by its own text.
std::optional<PlainStrings> find_plain_strings(const Json& parameters, const Json::json_pointer& pointer,
                                               const ToolCallFormat& format);

}  // namespace shoal::text
