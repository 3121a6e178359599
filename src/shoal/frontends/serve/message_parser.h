#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/io/text/chat_template.h"

namespace shoal::serve {

// How a model writes a tool call.
enum class ToolCallFormat {
  Tagged,  // Qwen: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere in the text.
  Bare,    // Llama 3: {"name": ..., "parameters": {...}} as the whole text; several with ";" between.
};

// Renders a sample call to find out. Returns nothing for another format, or if the template has no tools.
std::optional<ToolCallFormat> detect_tool_call_format(const text::ChatTemplate& chat_template);

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.
};

struct MessageParts {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

// Incrementally splits an assistant's text into a leading <think> block, tool calls and content. The result
// does not depend on chunk boundaries. White space around a block or call is dropped, and a malformed call
// becomes content.
class MessageParser {
 public:
  // Some templates open the <think> block at the end of `prompt`. Without a `form`, calls count as content.
  MessageParser(std::string_view prompt, std::optional<ToolCallFormat> form);

  // Returns the parts that this chunk makes certain. `hidden`, which may be empty, marks the bytes of special
  // tokens. They are parsed and kept in calls, but left out of reasoning and content.
  MessageParts push(std::string_view chunk, bool is_last, const std::vector<bool>& hidden = {});

 private:
  enum class State { Opening, Reasoning, Deciding, Content, TaggedCall, BareCalls };

  // Each consumes what it can of `buffer_`, and returns whether the state has changed.
  bool advance(MessageParts& parts);
  bool open();
  bool read_reasoning(MessageParts& parts);
  bool decide();
  bool read_content(MessageParts& parts);
  bool read_tagged_call(MessageParts& parts);
  bool read_bare_calls(MessageParts& parts);

  bool may_start_with(std::string_view marker) const;
  bool take_before(std::string_view marker, std::string& taken);
  void take(size_t count, std::string& taken);
  void enter(State state, size_t consumed);

  std::optional<ToolCallFormat> form_;
  State state_ = State::Opening;
  std::string buffer_;
  std::vector<bool> hidden_;  // One flag for each byte ever pushed, ending with those of `buffer_`.
  bool skips_space_ = false;
  bool has_ended_ = false;
};

}  // namespace shoal::serve
