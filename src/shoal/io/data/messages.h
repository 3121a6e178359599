#pragma once

#include <array>
#include <string_view>

#include "shoal/core/json.h"

// Normalizes one chat message from the many forms that data sets use.
namespace shoal::data {

// The fields that may hold an assistant's reasoning. Templates see the first three as aliases of each other.
inline constexpr std::array<std::string_view, 12> kReasoningFields = {
    "reasoning_content", "thinking", "reasoning", "reasoning_text", "reasoning_details",
    "thinking_blocks",   "think",    "thought",   "thoughts",       "tool_plan",
    "chain_of_thought",  "cot"};

// Returns the message with a standard "role", the "content" as one string, and any "tool_calls" as a list.
// Other fields are kept. `part_separator` joins the parts of a content that is a list.
Json read_message(const Json& given, std::string_view part_separator);

// Whether a field of the message, such as "weight", keeps it out of the loss.
bool is_excluded(const Json& message);

// Whether the text starts as a message or a list of them does, written as JSON or as Python prints it.
bool looks_like_messages(std::string_view text);

// Parses the value if it is JSON inside a string, as tools and calls often are. `name` is for errors.
Json parse_if_string(const Json& value, std::string_view name);

// Puts a bare tool or call into {"type": "function", "function": ...}.
Json as_function(Json description);

}  // namespace shoal::data
