#pragma once

#include "shoal/io/grammar/format.h"
#include "shoal/io/text/chat_template.h"

// Places a format in a chat model's reply. sequence({reasoning(...), answer(...)}) is a whole reply.
namespace shoal::grammar {

// The free reasoning that may come first, with its markers and the white space after it. It is required if
// `prompt`, the rendered conversation, has opened it. It is empty if the prompt has closed it, or if the
// template never spells its markers. With channels, it ends where the last message's header starts, after
// "<|start|>assistant".
Format reasoning(const text::ChatTemplate& chat_template, const text::ReplyFormat& reply,
                 std::string_view prompt);

// `content`, with the header or markers that the model writes around what is meant for the user.
Format answer(const text::ReplyFormat& reply, Format content);

// The whole reply of a model that answers with `content`. Without a template, `prompt` is plain text, and
// reasoning comes first only if that ends with <think>.
Format whole_reply(Format content, const text::ChatTemplate* chat_template, std::string_view prompt);

}  // namespace shoal::grammar
