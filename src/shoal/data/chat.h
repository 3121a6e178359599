#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shoal/base/json.h"
#include "shoal/data/train_on.h"
#include "shoal/text/chat_template.h"

namespace shoal::data {

// A conversation in the form that chat templates expect, built from any of the forms that files use.
class Chat {
 public:
  // Starts from what a row gives beside its turns: `system`, `tools` and `chat_template_kwargs`.
  explicit Chat(const Json& row);

  // `train` says whether the turn, if it is the assistant's, is a response rather than part of a prompt.
  void add_turn(std::string_view role, const std::string& content, bool train);

  // The messages in the row's `field`, spelled with `role` and `content` or with ShareGPT's `from` and
  // `value`.
  void add_messages(const Json& row, std::string_view field, bool train);

  // Puts bare function descriptions, as ShareGPT files list them, into {"type": "function", "function": ...}.
  void wrap_bare_tools();

  const text::Conversation& conversation() const { return conversation_; }

  // One for each of the assistant's turns.
  std::vector<bool> trained_turns(TrainOn train_on) const;

 private:
  struct AssistantTurn {
    bool is_response = false;
    bool is_excluded = false;  // By the message's own `weight` or `train`.
  };

  void add(Json message, AssistantTurn turn);

  text::Conversation conversation_{.messages = Json::array()};
  std::vector<AssistantTurn> assistant_turns_;
  bool excludes_other_turn_ = false;
};

}  // namespace shoal::data
