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

// Builds a conversation in the form that chat templates expect, from any of the supported data formats.
class Chat {
 public:
  // Reads the row's `system`, `tools` and `chat_template_kwargs` fields. `part_separator` joins the text
  // parts of a message whose content is a list.
  explicit Chat(const Json& row, std::string_view part_separator = "");

  // `train` is false for an assistant turn that is only part of the prompt.
  void add_turn(std::string_view role, const std::string& content, bool train);

  // Adds the message or messages in the row's `field`: `role` and `content`, or ShareGPT's `from` and
  // `value`.
  void add_messages(const Json& row, std::string_view field, bool train);

  // Puts bare function descriptions, as ShareGPT files list them, into {"type": "function", "function": ...}.
  void wrap_bare_tools();

  const text::Conversation& conversation() const { return conversation_; }

  // For each assistant turn, whether it counts in the loss.
  std::vector<bool> trained_turns(TrainOn train_on) const;

 private:
  void add(Json message, bool is_response);

  std::string part_separator_;
  text::Conversation conversation_{.messages = Json::array()};
  std::vector<bool> is_response_;  // One for each message.
  bool system_is_from_field_ = false;
};

// Whether the row has a system prompt or tools, and so needs the chat template.
bool has_chat_fields(const Json& row);

}  // namespace shoal::data
