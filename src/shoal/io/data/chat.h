#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/io/data/messages.h"
#include "shoal/io/data/train_on.h"
#include "shoal/io/text/chat_template.h"

namespace shoal::data {

inline constexpr std::array<std::string_view, 4> kSystemFields = {"system", "system_prompt", "system_message",
                                                                  "system_instruction"};

// A conversation in the form that chat templates expect, built from any of the forms that files use.
class Chat {
 public:
  // Starts from what a row gives beside its turns: `system`, `tools` and `chat_template_kwargs`.
  // `part_separator` goes between the text parts of a message.
  explicit Chat(const Json& row, std::string_view part_separator = "");

  // `train` says whether the turn, if it is the assistant's, is a response rather than part of a prompt.
  void add_turn(std::string_view role, const std::string& content, bool train);

  // The message or messages in the row's `field`, spelled with `role` and `content` or with ShareGPT's `from`
  // and `value`.
  void add_messages(const Json& row, std::string_view field, bool train);

  // Puts bare function descriptions, as ShareGPT files list them, into {"type": "function", "function": ...}.
  void wrap_bare_tools();

  const text::Conversation& conversation() const { return conversation_; }

  // One for each of the assistant's turns.
  std::vector<bool> trained_turns(TrainOn train_on) const;

 private:
  void add(Json message, bool is_response);

  std::string part_separator_;
  text::Conversation conversation_{.messages = Json::array()};
  std::vector<bool> is_response_;  // One for each message.
  bool system_is_from_field_ = false;
};

// Whether the row has a system prompt or tools, which only a conversation can show.
bool has_chat_fields(const Json& row);

}  // namespace shoal::data
