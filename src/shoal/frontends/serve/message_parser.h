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

// Found by having the template write one. Empty for any other form, and for a template without tools.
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

// Splits an assistant's text, as it arrives, into the <think> block at its start, tool calls and the rest.
// The parts do not depend on how the text was cut. White space beside a block or a call is dropped, and a
// call that is not well formed is content.
class MessageParser {
 public:
  // Some templates open the <think> block at the end of the `prompt`. Without a `form`, all calls are
  // content.
  MessageParser(std::string_view prompt, std::optional<ToolCallFormat> form);

  // What is settled by this chunk. The bytes that `hidden` marks count in parsing, and stay in a call, but
  // are left out of the reasoning and the content. It may be empty.
  MessageParts push(std::string_view chunk, bool is_last, const std::vector<bool>& hidden = {});

 private:
  enum class State { Opening, Reasoning, Deciding, Content, TaggedCall, BareCalls };

  // Each takes from `buffer_` what it can, and says whether it has moved on to another state.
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
  std::vector<bool> hidden_;  // For each byte that was ever pushed. Those of `buffer_` are the last.
  bool skips_space_ = false;  // Until the next text that is not white space.
  bool has_ended_ = false;
};

}  // namespace shoal::serve
