#pragma once

#include <string>
#include <vector>

#include "shoal/io/text/chat_template.h"

// Chat templates silently drop fields that they do not know. This check keeps such rows out of training.
namespace shoal::data {

// Rejects a conversation, rendered as `text`, if the template drops its tools, part of a trained turn, or a
// message before one. `trained` has an entry for each assistant turn.
//
// Many templates drop a turn's reasoning once the next question is asked, as they do at inference. That is
// allowed, and the function returns whether it happened.
bool check_dropped_fields(const text::ChatTemplate& chat_template, const text::Conversation& conversation,
                          const std::string& text, const std::vector<bool>& trained);

}  // namespace shoal::data
