#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/io/text/chat/tool_calls.h"

namespace shoal::text {

struct MessageParts {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;  // One without a name has more of the previous call's arguments.
};

// What a grammar has made certain of a reply.
struct Guarantees {
  bool has_exact_openers = false;  // A call without a marker starts with one of unmarked_openers().
  bool has_exact_answer = false;   // Unless the answer opens with a call, it is content, whatever it spells.
  bool has_no_reasoning = false;
};

// Incrementally splits an assistant's text into reasoning, tool calls and content. The result does not depend
// on chunk boundaries. White space around a block or call is dropped. A call that is malformed before its
// arguments begin becomes content. After that it cannot be taken back, so it is left incomplete.
class MessageParser {
 public:
  // Some templates open the reasoning at the end of `prompt`. Without a format for `calls`, they count as
  // content. The schemas of the `tools` give the types of arguments.
  MessageParser(std::string_view prompt, const ReplyFormat& reply, const ToolCallFormat* calls, Json tools,
                const Guarantees& guarantees = {});

  // Returns the parts that this chunk makes certain. `hidden`, which may be empty, marks the bytes of special
  // tokens. They are parsed and kept in calls, but left out of reasoning and content.
  MessageParts push(std::string_view chunk, Ending ending, const std::vector<bool>& hidden = {});

 private:
  enum class State { Opening, Header, Reasoning, CallInReasoning, Deciding, Content, Answer, Calls };

  // The first of some markers in `buffer_`. If there is none, the marker is empty and stands at the end.
  struct Found {
    size_t at;
    std::string_view marker;
    size_t end() const { return at + marker.size(); }
  };

  // Each consumes what it can of `buffer_`, and returns whether the state has changed.
  bool advance(MessageParts& parts);
  bool open();
  bool read_header(MessageParts& parts);
  bool read_reasoning(MessageParts& parts);
  bool read_call_in_reasoning(MessageParts& parts);
  bool decide();
  bool read_content(MessageParts& parts);
  bool read_answer(MessageParts& parts);
  bool read_calls(MessageParts& parts);

  void pass_on(std::vector<ToolCall> calls, MessageParts& parts);
  State content_state() const { return guarantees_.has_exact_answer ? State::Answer : State::Content; }

  bool has_ended() const { return ending_ != Ending::NotYet; }
  bool starts_with(std::string_view marker) const;
  bool may_start_with(std::string_view marker) const;
  std::string_view message_end() const { return reply_->channels ? reply_->channels->body.end : ""; }
  std::string_view call_marker() const;
  Found find_first(std::span<const std::string_view> markers, size_t from) const;
  std::optional<Found> wait_for(std::span<const std::string_view> markers);
  Found take_before(std::span<const std::string_view> markers, std::string& taken);
  void take(size_t count, std::string& taken);
  void enter(State state, size_t consumed);
  void begin_calls(size_t inside);

  const ReplyFormat* reply_;
  const ToolCallFormat* calls_;
  std::shared_ptr<const Json> tools_;  // Shared by the copies that parse a request's samples.
  Guarantees guarantees_;
  State state_;
  Ending ending_ = Ending::NotYet;
  std::string buffer_;
  std::vector<bool> hidden_;  // One flag for each byte ever pushed, ending with those of `buffer_`.
  bool skips_space_ = false;
  bool prompt_opens_reasoning_;
  ValueEnd value_end_ = ValueEnd::Paired;

  // Where a call in the reasoning is yet to be searched for the reasoning's end.
  size_t searched_ = 0;

  // Within a block of calls: where its inside starts in `buffer_`, the size at which it is read again, and
  // how much of each call has been returned.
  struct Sent {
    size_t size = 0;
    bool is_complete = false;
  };
  size_t inside_ = 0, next_reading_ = 0;
  std::vector<Sent> sent_;

  // With channels: the tool that the last header named, and the kinds of message that there have been.
  std::string recipient_;
  bool has_reasoning_ = false, has_content_ = false;
};

}  // namespace shoal::text
