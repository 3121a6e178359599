#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shoal/frontends/serve/protocols.h"
#include "shoal/io/text/chat/message_parser.h"

namespace shoal::serve {

// More of one tool call. Only its first delta has the id and the name.
struct CallDelta {
  int64_t index;
  std::string id, name;
  std::string arguments;
  bool is_complete;  // True in its last delta, unless it is cut off or malformed.
};

struct ChatDelta {
  std::string reasoning, content;
  std::vector<CallDelta> calls;  // In order, and at most one for each call.
};

// Turns the tokens of one chat reply into its reasoning, content and tool calls.
class ChatReply {
 public:
  struct Options {
    bool skips_special_tokens;
    bool allows_several_calls;
  };

  // A call never gets an id that occurs in `prompt`.
  ChatReply(text::MessageParser parser, const Options& options, std::string prompt);

  ChatDelta push(const inference::Output& output);

  // Whether there are calls, and the last one so far is complete.
  bool has_whole_calls() const { return calls_ > 0 && is_call_complete_; }

 private:
  std::string id_of(const text::ToolCall& call);

  text::MessageParser parser_;
  Options options_;
  std::shared_ptr<std::string> taken_ids_;  // A text in which every id occurs, shared by a request's samples.
  int64_t calls_ = 0;
  bool is_call_complete_ = false;
  bool drops_calls_ = false;
};

// Returns the token, log-probability and bytes of the output's token, with the same for its "top_logprobs".
Json chat_logprob(const ServedModel& model, const inference::Output& output);

}  // namespace shoal::serve
