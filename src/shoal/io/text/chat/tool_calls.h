#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/io/text/chat/formats.h"

// Reads the tool calls that a model has written or is still writing, in any ToolCallFormat.
namespace shoal::text {

// The model may stop by itself, or be cut off by the length limit or a stop string.
enum class Ending { NotYet, Stop, Cut };

struct ToolCall {
  std::string name;
  std::string arguments;     // A JSON object, or as much of one as has been written.
  std::string id;            // Empty unless the model wrote one before the arguments.
  bool is_complete = false;  // The arguments are whole and well formed.
};

struct ToolCallBlock {
  // A call counts once it has a name and its arguments have begun. More text only ever adds to these.
  std::vector<ToolCall> calls;
  bool needs_more = false;  // The text ends inside the block, and the model has not stopped.

  // Otherwise, that many bytes have been read. Those from `used` on are malformed, and belong to no call.
  size_t size = 0, used = 0;
};

// Where a value ends in ArgumentSyntax::Tags, which escapes nothing.
enum class ValueEnd {
  Paired,   // At the marker that pairs with its opening, so that the value may quote whole calls.
  Nearest,  // At the first place that fits, even if the model has left out the marker.
};

// `text` runs from after the block's opening marker to the end of the reply so far. `tools` are those of the
// request, in OpenAI's form, and are "strict" if a grammar has enforced their schemas. If the message's
// header has named the tool, pass that `name`. `value_end` becomes Nearest if the model stops with a value
// unpaired.
ToolCallBlock read_tool_calls(const ToolCallFormat& format, std::string_view text, Ending ending,
                              const Json& tools, std::string_view name, ValueEnd& value_end);

// Returns what a grammar makes a model write before the arguments, if the format's calls are JSON objects or
// open with their name.
std::string call_head(const ToolCallFormat& format, std::string_view name);

// Returns the texts with which a call under a grammar starts if it has no marker. Most formats have none.
std::vector<std::string> unmarked_openers(const ToolCallFormat& format, const Json& tools);

// Returns the name of a tool with which `text` starts.
std::string_view leading_name(std::string_view text);

// Returns the length of the longest ending of `text` that more text could make into one of the markers.
size_t unfinished_marker_size(std::string_view text, std::span<const std::string_view> markers);

}  // namespace shoal::text
