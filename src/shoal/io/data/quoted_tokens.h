#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shoal/io/text/chat_template.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::data {

// Guards against special-token injection: a user, tool or document that contains "<|im_end|>" must not be
// able to end its turn. `text` is render(conversation). Returns the ascending positions in it of untrusted
// bytes that could start a control token, for Tokenizer::encode_with_offsets.
std::vector<size_t> find_quoted_bytes(const text::Conversation& conversation, const std::string& text,
                                      const std::function<std::string(const text::Conversation&)>& render,
                                      const text::Tokenizer& tokenizer);

}  // namespace shoal::data
