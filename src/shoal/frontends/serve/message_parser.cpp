#include "shoal/frontends/serve/message_parser.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/inference/reply_text.h"
#include "shoal/io/data/fields.h"

namespace shoal::serve {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kSpace = " \t\r\n";
constexpr std::string_view kThinkBegin = "<think>";
constexpr std::string_view kThinkEnd = "</think>";
constexpr std::string_view kCallBegin = "<tool_call>";
constexpr std::string_view kCallEnd = "</tool_call>";
constexpr std::string_view kPythonTag = "<|python_tag|>";

std::string_view without_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// Strings are skipped because an argument may itself contain the marker that ends its call.
size_t find_outside_strings(std::string_view json, std::string_view marker) {
  bool in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    if (!in_string && json.substr(at).starts_with(marker)) return at;
    if (json[at] == '"') in_string = !in_string;
    if (in_string && json[at] == '\\') ++at;
  }
  return kNowhere;
}

// Without tags, only the arguments distinguish a call from an answer that happens to be JSON with a name.
std::optional<ToolCall> read_call(std::string_view text, ToolCallFormat form) {
  Json call;
  try {
    call = parse_json(text, "a tool call");
  } catch (const InputError&) {
    return std::nullopt;
  }
  const Json* name = data::find_field(call, "name");
  const Json* arguments = data::find_field(call, call.contains("arguments") ? "arguments" : "parameters");
  if (name == nullptr || !name->is_string()) return std::nullopt;
  if (arguments != nullptr ? !arguments->is_object() : form == ToolCallFormat::Bare) return std::nullopt;
  return ToolCall{name->get<std::string>(), arguments != nullptr ? arguments->dump() : "{}"};
}

}  // namespace

std::optional<ToolCallFormat> detect_tool_call_format(const text::ChatTemplate& chat_template) {
  const Json messages = Json::parse(R"([{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls":
      [{"id": "123456789", "type": "function", "function": {"name": "called", "arguments": {"x": 1}}}]}])");
  const Json tools = Json::parse(R"([{"type": "function", "function":
      {"name": "offered", "description": "?", "parameters": {"type": "object", "properties": {}}}}])");
  std::string text;
  try {
    text = chat_template.render({.messages = messages, .tools = tools}, /*add_generation_prompt=*/false);
  } catch (const InputError&) {
    return std::nullopt;
  }
  const auto has = [&](std::string_view part) { return text.find(part) != kNowhere; };
  // Other families put XML between the same tags.
  if (has(kCallBegin) && !has("<function=") && !has("<arg_key>")) return ToolCallFormat::Tagged;
  return has(R"("called", "parameters")") ? std::optional(ToolCallFormat::Bare) : std::nullopt;
}

MessageParser::MessageParser(std::string_view prompt, std::optional<ToolCallFormat> form) : form_(form) {
  if (without_trailing_space(prompt).ends_with(kThinkBegin)) enter(State::Reasoning, 0);
}

MessageParts MessageParser::push(std::string_view chunk, bool is_last, const std::vector<bool>& hidden) {
  buffer_ += chunk;
  hidden_.insert(hidden_.end(), hidden.begin(), hidden.end());
  hidden_.resize(hidden_.size() + chunk.size() - hidden.size());
  has_ended_ = is_last;
  MessageParts parts;
  while (advance(parts)) {
  }
  return parts;
}

bool MessageParser::advance(MessageParts& parts) {
  if (skips_space_) {
    buffer_.erase(0, buffer_.find_first_not_of(kSpace));
    skips_space_ = buffer_.empty();
  }
  switch (state_) {
    case State::Opening:
      return open();
    case State::Reasoning:
      return read_reasoning(parts);
    case State::Deciding:
      return decide();
    case State::Content:
      return read_content(parts);
    case State::TaggedCall:
      return read_tagged_call(parts);
    case State::BareCalls:
      return read_bare_calls(parts);
  }
  return false;
}

void MessageParser::take(size_t count, std::string& taken) {
  taken += inference::without_special(std::string_view(buffer_).substr(0, count), hidden_,
                                      hidden_.size() - buffer_.size());
  buffer_.erase(0, count);
}

// Drops a block's marker or a call, and with it the white space that follows.
void MessageParser::enter(State state, size_t consumed) {
  state_ = state;
  buffer_.erase(0, consumed);
  skips_space_ = true;
}

// Returns whether more text is needed to tell if the buffer starts with `marker`.
bool MessageParser::may_start_with(std::string_view marker) const {
  const std::string_view text = without_leading_space(buffer_);
  return !has_ended_ && text.size() < marker.size() && marker.starts_with(text);
}

// Moves to `taken` the text that certainly precedes the marker, holding back the white space just before it.
// Returns whether the marker has arrived.
bool MessageParser::take_before(std::string_view marker, std::string& taken) {
  const std::string_view text = buffer_;
  size_t end = text.find(marker);
  const bool found = end != kNowhere;
  if (!found) {
    end = text.size() - std::min(text.size(), marker.size());
    while (!marker.starts_with(text.substr(end))) ++end;
  }
  end = has_ended_ && !found ? text.size() : without_trailing_space(text.substr(0, end)).size();
  take(end, taken);
  return found;
}

bool MessageParser::open() {
  if (may_start_with(kThinkBegin)) return false;
  if (without_leading_space(buffer_).starts_with(kThinkBegin)) {
    enter(State::Reasoning, buffer_.find(kThinkBegin) + kThinkBegin.size());
  } else {
    state_ = State::Deciding;
  }
  return true;
}

bool MessageParser::read_reasoning(MessageParts& parts) {
  if (!take_before(kThinkEnd, parts.reasoning)) return false;
  enter(State::Deciding, buffer_.find(kThinkEnd) + kThinkEnd.size());
  return true;
}

bool MessageParser::decide() {
  if (form_ == ToolCallFormat::Bare && may_start_with(kPythonTag)) return false;
  const std::string_view text = without_leading_space(buffer_);
  const bool may_be_calls =
      form_ == ToolCallFormat::Bare && (text.starts_with('{') || text.starts_with(kPythonTag));
  state_ = may_be_calls ? State::BareCalls : State::Content;
  return true;
}

bool MessageParser::read_content(MessageParts& parts) {
  if (form_ != ToolCallFormat::Tagged) {
    take(buffer_.size(), parts.content);
    return false;
  }
  if (!take_before(kCallBegin, parts.content)) return false;
  state_ = State::TaggedCall;
  return true;
}

// Models often end their turn without the closing tag.
bool MessageParser::read_tagged_call(MessageParts& parts) {
  const size_t begin = buffer_.find(kCallBegin) + kCallBegin.size();
  const std::string_view inside = std::string_view(buffer_).substr(begin);
  const size_t length = find_outside_strings(inside, kCallEnd);
  if (length == kNowhere && !has_ended_) return false;
  const size_t end = length == kNowhere ? buffer_.size() : begin + length + kCallEnd.size();
  if (std::optional<ToolCall> call = read_call(inside.substr(0, length), ToolCallFormat::Tagged)) {
    parts.calls.push_back(std::move(*call));
    enter(State::Content, end);
  } else {
    take(end, parts.content);
    state_ = State::Content;
  }
  return true;
}

bool MessageParser::read_bare_calls(MessageParts& parts) {
  if (!has_ended_) return false;
  std::string_view rest = without_leading_space(buffer_);
  if (rest.starts_with(kPythonTag)) rest.remove_prefix(kPythonTag.size());
  do {
    const size_t length = find_outside_strings(rest, ";");
    std::optional<ToolCall> call = read_call(rest.substr(0, length), ToolCallFormat::Bare);
    if (!call) {
      parts.calls.clear();
      take(buffer_.size(), parts.content);
      break;
    }
    parts.calls.push_back(std::move(*call));
    rest = length == kNowhere ? "" : without_leading_space(rest.substr(length + 1));
  } while (!rest.empty());
  return false;
}

}  // namespace shoal::serve
