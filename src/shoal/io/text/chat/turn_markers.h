#pragma once

#include <optional>
#include <string_view>

// Recognizes the role headers and end-of-turn markers that a chat template prints. No tokenizer is available
// here, so text is compared in pieces: a tag such as <|im_end|> or [INST], a word, or any other byte.
namespace shoal::text::chat {

// The length in bytes of the longest common prefix that ends between two pieces.
size_t common_prefix(std::string_view a, std::string_view b);

// Where the model's own text starts in `turn`, given the generation prompt. `before` is all the text before
// the turn, where some templates put the header. Empty if the turn lacks the header.
std::optional<size_t> skip_header(std::string_view turn, std::string_view before, std::string_view prompt);

// The tag with which the text starts, after any white space. Empty if it starts with something else.
std::string_view leading_tag(std::string_view text);

// Whether the text opens with something like "<|assistant|>" or "Assistant:".
bool opens_with_role(std::string_view text);

// The length of the end-of-turn marker at the start of the text after an answer. It runs through the EOS
// token if there is one, else through the first run of tags, else through all of a plain-text ending.
size_t closer_size(std::string_view after_answer, std::string_view eos_token);

}  // namespace shoal::text::chat
