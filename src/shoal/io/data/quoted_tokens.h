#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shoal/io/text/chat_template.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::data {

// Users, tools and documents may quote a control token, and must not be able to forge a turn with it. Given
// `text`, which is render(conversation), this returns the ascending positions of the bytes that they wrote
// and that could begin such a token.
std::vector<size_t> find_quoted_bytes(const text::Conversation& conversation, const std::string& text,
                                      const std::function<std::string(const text::Conversation&)>& render,
                                      const text::Tokenizer& tokenizer);

}  // namespace shoal::data
