#include "shoal/io/text/chat/message_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "shoal/core/strings.h"
#include "shoal/io/text/chat/tool_schemas.h"

namespace shoal::text {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kBlanks = " \t\r\n";

// A block of calls is read again from its start whenever it has grown by one part in this many. That is at
// every token of a short call, and it keeps the time linear for a long one.
constexpr size_t kReadingSteps = 128;

// Returns the name that follows `marker` in a message's header, if any does.
std::string_view name_after(std::string_view header, std::string_view marker) {
  const size_t at = header.find(marker);
  return at == kNowhere ? "" : leading_name(trimmed(header.substr(at + marker.size())));
}

}  // namespace

MessageParser::MessageParser(std::string_view prompt, const ReplyFormat& reply, const ToolCallFormat* calls,
                             Json tools, const Guarantees& guarantees)
    : reply_(&reply),
      calls_(calls),
      tools_(std::make_shared<const Json>(std::move(tools))),
      guarantees_(guarantees),
      state_(reply.channels                ? State::Header
             : guarantees.has_no_reasoning ? State::Deciding
                                           : State::Opening),
      prompt_opens_reasoning_(trimmed(prompt).ends_with(reply.reasoning.begin)) {}

MessageParts MessageParser::push(std::string_view chunk, Ending ending, const std::vector<bool>& hidden) {
  // More of the white space that is held back decides nothing, and a model may write it without end.
  const bool adds_space =
      !buffer_.empty() && kBlanks.find(buffer_.back()) != kNowhere && trimmed(chunk).empty();
  buffer_ += chunk;
  hidden_.insert(hidden_.end(), hidden.begin(), hidden.end());
  hidden_.resize(hidden_.size() + chunk.size() - hidden.size());
  ending_ = ending;
  if (adds_space && !has_ended()) return {};
  MessageParts parts;
  while (advance(parts)) {
  }
  return parts;
}

bool MessageParser::advance(MessageParts& parts) {
  if (skips_space_) {
    buffer_.erase(0, buffer_.find_first_not_of(kBlanks));
    skips_space_ = buffer_.empty();
  }
  switch (state_) {
    case State::Opening:
      return open();
    case State::Header:
      return read_header(parts);
    case State::Reasoning:
      return read_reasoning(parts);
    case State::CallInReasoning:
      return read_call_in_reasoning(parts);
    case State::Deciding:
      return decide();
    case State::Content:
      return read_content(parts);
    case State::Answer:
      return read_answer(parts);
    case State::Calls:
      return read_calls(parts);
  }
  return false;
}

void MessageParser::take(size_t count, std::string& taken) {
  const size_t first = hidden_.size() - buffer_.size();
  for (size_t at = 0; at < count; ++at) {
    if (!hidden_[first + at]) taken += buffer_[at];
  }
  buffer_.erase(0, count);
}

// Drops a block's marker or a call, and with it the white space that follows.
void MessageParser::enter(State state, size_t consumed) {
  state_ = state;
  buffer_.erase(0, consumed);
  skips_space_ = true;
}

// The block's opening stays in the buffer, since a malformed block is content from its start.
void MessageParser::begin_calls(size_t inside) {
  state_ = State::Calls;
  inside_ = inside;
  next_reading_ = 0;
  sent_.clear();
}

// Returns the marker with which a call may start in the middle of a text, if the format has one.
std::string_view MessageParser::call_marker() const {
  return calls_ != nullptr && !calls_->is_whole_reply && !reply_->channels ? calls_->block.begin : "";
}

bool MessageParser::starts_with(std::string_view marker) const {
  return trimmed(buffer_).starts_with(marker);
}

// Returns whether more text is needed to tell if the buffer starts with `marker`.
bool MessageParser::may_start_with(std::string_view marker) const {
  const std::string_view text =
      std::string_view(buffer_).substr(std::min(buffer_.find_first_not_of(kBlanks), buffer_.size()));
  return !has_ended() && text.size() < marker.size() && marker.starts_with(text);
}

MessageParser::Found MessageParser::find_first(std::span<const std::string_view> markers, size_t from) const {
  Found first{.at = buffer_.size()};
  for (const std::string_view marker : markers) {
    const size_t at = marker.empty() ? kNowhere : buffer_.find(marker, from);
    if (at < first.at) first = {at, marker};
  }
  return first;
}

// Searches on from `searched_`. Returns nothing until a marker has arrived or the reply has ended.
std::optional<MessageParser::Found> MessageParser::wait_for(std::span<const std::string_view> markers) {
  const Found found = find_first(markers, searched_);
  if (!found.marker.empty() || has_ended()) return found;
  searched_ = std::max(searched_, buffer_.size() - unfinished_marker_size(buffer_, markers));
  return std::nullopt;
}

// Moves to `taken` the text that certainly precedes all the markers, holding back the white space just before
// them. Returns the first marker, if one has arrived.
MessageParser::Found MessageParser::take_before(std::span<const std::string_view> markers,
                                                std::string& taken) {
  Found found = find_first(markers, 0);
  size_t end = found.at;
  const bool expects_marker =
      !has_ended() && !std::ranges::all_of(markers, [](std::string_view marker) { return marker.empty(); });
  if (found.marker.empty() && expects_marker) end -= unfinished_marker_size(buffer_, markers);
  if (!found.marker.empty() || expects_marker) {
    end = std::string_view(buffer_).substr(0, end).find_last_not_of(kBlanks) + 1;
  }
  take(end, taken);
  found.at -= end;
  return found;
}

bool MessageParser::open() {
  const std::string_view marker = reply_->reasoning.begin;
  if (may_start_with(marker)) return false;
  if (starts_with(marker)) {
    enter(State::Reasoning, buffer_.find(marker) + marker.size());
  } else if (prompt_opens_reasoning_) {
    enter(State::Reasoning, 0);
  } else {
    state_ = State::Deciding;
  }
  return true;
}

bool MessageParser::read_header(MessageParts& parts) {
  const Channels& channels = *reply_->channels;
  const std::array openers = {channels.start, channels.channel, channels.recipient};
  if (std::ranges::any_of(openers, [&](auto marker) { return may_start_with(marker); })) return false;
  const bool is_header = std::ranges::any_of(openers, [&](auto marker) { return starts_with(marker); });
  const size_t end = is_header ? buffer_.find(channels.body.begin) : kNowhere;
  if (end == kNowhere) {
    // A header that is cut off says nothing. If the model stopped there, it was an answer.
    if (is_header && ending_ != Ending::Stop) return false;
    state_ = State::Content;
    return true;
  }
  const std::string_view header = std::string_view(buffer_).substr(0, end);
  recipient_ = calls_ != nullptr ? name_after(header, calls_->block.begin) : "";
  const bool is_reasoning = name_after(header, channels.channel) == channels.reasoning;
  enter(is_reasoning ? State::Reasoning : content_state(), end + channels.body.begin.size());
  if (!recipient_.empty()) {
    begin_calls(0);
  } else if (std::exchange(is_reasoning ? has_reasoning_ : has_content_, true)) {
    (is_reasoning ? parts.reasoning : parts.content) += '\n';
  }
  return true;
}

bool MessageParser::read_reasoning(MessageParts& parts) {
  const Found found =
      take_before(std::array{reply_->reasoning.end, message_end(), call_marker()}, parts.reasoning);
  if (found.marker.empty()) return false;
  if (found.marker == call_marker()) {
    state_ = State::CallInReasoning;
    searched_ = found.end();
  } else {
    enter(reply_->channels ? State::Header : State::Deciding, found.end());
  }
  return true;
}

// A model may only think about a call, or may make it without closing its reasoning. It has done the latter
// if it stops before the reasoning's end marker.
bool MessageParser::read_call_in_reasoning(MessageParts& parts) {
  const std::array ends = {reply_->reasoning.end};
  const std::optional<Found> awaited = wait_for(ends);
  if (!awaited) return false;
  if (awaited->marker.empty() && ending_ == Ending::Stop) {
    MessageParser trial = *this;
    trial.state_ = State::Content;
    if (!trial.push("", ending_).calls.empty()) {
      state_ = State::Content;
      return true;
    }
  }
  const Found found = take_before(ends, parts.reasoning);
  enter(State::Deciding, found.end());
  return true;
}

// In some formats, a call at the start of the answer has no marker.
bool MessageParser::decide() {
  std::vector<std::string> openers;
  if (calls_ != nullptr) {
    if (guarantees_.has_exact_openers) {
      openers = unmarked_openers(*calls_, *tools_);
    } else if (calls_->is_whole_reply) {
      openers = {"{"};
    } else if (calls_->opens_with_name) {
      for (const std::string_view name : tool_names(*tools_)) openers.emplace_back(name);
    }
    if (calls_->is_whole_reply || guarantees_.has_exact_answer) openers.emplace_back(calls_->block.begin);
  }
  const std::string_view answer = guarantees_.has_exact_answer ? reply_->answer.begin : "";
  if (may_start_with(answer) ||
      std::ranges::any_of(openers, [&](const auto& opener) { return may_start_with(opener); })) {
    return false;
  }
  state_ = content_state();
  if (std::ranges::any_of(openers, [&](const auto& opener) { return starts_with(opener); })) {
    const std::string_view marker = calls_->block.begin;
    begin_calls(starts_with(marker) ? buffer_.find(marker) + marker.size() : 0);
  } else if (starts_with(answer)) {
    buffer_.erase(0, buffer_.find(answer) + answer.size());
  }
  return true;
}

bool MessageParser::read_content(MessageParts& parts) {
  const std::string_view reasoning = reply_->reasons_anywhere ? reply_->reasoning.begin : "";
  const std::string_view call_end = reply_->channels && calls_ != nullptr ? calls_->block.end : "";
  const Found found = take_before(
      std::array{call_marker(), reasoning, message_end(), call_end, reply_->answer.begin, reply_->answer.end},
      parts.content);
  if (found.marker.empty()) return false;
  if (found.marker == call_marker()) {
    begin_calls(found.end());
  } else if (found.marker == reasoning) {
    enter(State::Reasoning, found.end());
  } else {
    enter(reply_->channels ? State::Header : State::Content, found.end());
  }
  return true;
}

// Only a marker that ends the whole reply is left out.
bool MessageParser::read_answer(MessageParts& parts) {
  const std::string_view end = reply_->answer.end;
  size_t held = unfinished_marker_size(buffer_, {&end, 1});
  if (has_ended() && held < end.size()) held = 0;
  take(buffer_.size() - held, parts.content);
  return false;
}

// Returns in `parts` what the block's calls have gained since it was last read.
void MessageParser::pass_on(std::vector<ToolCall> calls, MessageParts& parts) {
  sent_.resize(calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    ToolCall& call = calls[index];
    const Sent before = std::exchange(sent_[index], {call.arguments.size(), call.is_complete});
    if (before.size == 0) {
      parts.calls.push_back(std::move(call));
    } else if (before.size < call.arguments.size() || before.is_complete != call.is_complete) {
      parts.calls.push_back(
          {.arguments = call.arguments.substr(before.size), .is_complete = call.is_complete});
    }
  }
}

bool MessageParser::read_calls(MessageParts& parts) {
  if (buffer_.size() < next_reading_ && !has_ended()) return false;
  next_reading_ = buffer_.size() + buffer_.size() / kReadingSteps;
  ToolCallBlock block = read_tool_calls(*calls_, std::string_view(buffer_).substr(inside_), ending_, *tools_,
                                        recipient_, value_end_);
  pass_on(std::move(block.calls), parts);
  if (block.needs_more && !has_ended()) return false;

  if (sent_.empty()) {
    take(block.needs_more ? buffer_.size() : inside_ + block.size, parts.content);
    state_ = content_state();
  } else if (block.needs_more) {
    enter(State::Content, buffer_.size());  // The rest is a piece of a marker or of a value.
  } else {
    enter(State::Content, inside_ + block.used);
    take(block.size - block.used, parts.content);
    skips_space_ = block.size == block.used;
  }
  return true;
}

}  // namespace shoal::text
