#pragma once

#include <string>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/io/text/chat/formats.h"

// Reads the tool calls that a model has written, in any ToolCallFormat.
namespace shoal::text {

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.
  std::string id;         // Empty unless the model wrote one.
};

struct ToolCallBlock {
  std::vector<ToolCall> calls;  // Empty if the text is malformed.
  bool ends_in_value = false;   // The text stops inside a string, so what seemed to end the block did not.
};

// Where a value ends in ArgumentSyntax::Tags, which escapes nothing.
enum class ValueEnd {
  Paired,   // At the marker that pairs with its opening, so that the value may quote whole calls.
  Nearest,  // At the first place that fits, even if the model has left out the marker.
};

// `text` is what stands between the block's markers. `tools` are those of the request, in OpenAI's form. If
// the message's header has named the tool, pass that `name`, and the text is only the arguments.
ToolCallBlock read_tool_calls(const ToolCallFormat& format, std::string_view text, const Json& tools,
                              std::string_view name, ValueEnd value_end);

// The views point into `tools`.
std::vector<std::string_view> tool_names(const Json& tools);

// Returns the name of a tool with which `text` starts.
std::string_view leading_name(std::string_view text);

}  // namespace shoal::text
