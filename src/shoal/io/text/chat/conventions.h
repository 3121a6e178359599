#pragma once

#include <functional>
#include <string>

#include "shoal/io/text/chat/formats.h"
#include "shoal/io/text/chat_template.h"

namespace shoal::text::chat {

// Renders a conversation after changing it to fit the given conventions. It may throw an InputError.
using TrialRenderer = std::function<std::string(const Conversation&, const Conventions&)>;

// Finds a template's conventions by rendering samples. One is adopted only if a sample fails or loses a part
// without it, and is whole with it, so whatever transformers renders in full stays as it is.
Conventions learn_conventions(std::string_view source, const TrialRenderer& render);

// Whether the conversation has tools, calls, results or reasoning, which are all that conventions change.
bool depends_on_conventions(const Conversation& conversation);

}  // namespace shoal::text::chat
