#pragma once

#include <string>
#include <vector>

#include "shoal/io/text/chat_template.h"

// Chat templates pass over whatever they were not written for, without an error.
namespace shoal::data {

// Rejects a conversation, rendered as `text`, if the template leaves out its tools, a part of a trained turn
// or a message that leads up to one. `trained` has a value for each of the assistant's turns.
//
// Many templates show a turn's reasoning only until the next question, and that is how the model meets it in
// use. That is no fault, and the result says whether it happened.
bool check_omissions(const text::ChatTemplate& chat_template, const text::Conversation& conversation,
                     const std::string& text, const std::vector<bool>& trained);

}  // namespace shoal::data
