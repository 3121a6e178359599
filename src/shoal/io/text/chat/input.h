#pragma once

#include "shoal/core/json.h"
#include "shoal/io/text/jinja/value.h"

// Converts a conversation's JSON to template values. The values point into the JSON's strings, so the JSON
// must outlive them.
namespace shoal::text::chat {

jinja::Value value_of(const Json& json);

// As in transformers, null fields are dropped and reasoning is offered under each of its names. Tool-call
// arguments become mappings, or strings of JSON if `arguments_are_text`.
jinja::Items prepare_messages(const Json& messages, bool arguments_are_text);

// Undefined if the value is not a mapping or lacks the field.
jinja::Value field_of(const jinja::Value& object, std::string_view name);

const std::string& role_of(const jinja::Value& message);
inline bool is_assistant(const jinja::Value& message) { return role_of(message) == "assistant"; }

// The part of a tool call that holds its name and arguments.
jinja::Value function_of(const jinja::Value& tool_call);

// A copy of the mapping, with the field replaced or added.
jinja::Value with_field(const jinja::Value& object, std::string_view name, jinja::Value value);

}  // namespace shoal::text::chat
