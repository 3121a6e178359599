#pragma once

#include <array>
#include <string_view>

#include "shoal/core/json.h"

// One message, from any of the ways in which files spell it.
namespace shoal::data {

// Where an assistant's message may keep its reasoning. Templates get the first three under each other's
// names.
inline constexpr std::array<std::string_view, 12> kReasoningFields = {
    "reasoning_content", "thinking", "reasoning", "reasoning_text", "reasoning_details",
    "thinking_blocks",   "think",    "thought",   "thoughts",       "tool_plan",
    "chain_of_thought",  "cot"};

// As chat templates expect it: a standard "role", the "content" as one string, and any "tool_calls" as a
// list. Other fields stay as they are. `part_separator` goes between the parts of a content that is a list.
Json read_message(const Json& given, std::string_view part_separator);

// Whether a field of the message, such as "weight", keeps it out of the loss.
bool is_excluded(const Json& message);

// Tools and calls are often stored as JSON inside a string. `name` is the field's.
Json unpacked(const Json& value, std::string_view name);

// Puts a bare tool or call into {"type": "function", "function": ...}.
Json as_function(Json description);

}  // namespace shoal::data
