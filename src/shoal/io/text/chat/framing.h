#pragma once

#include <optional>
#include <string>
#include <string_view>

// Reads the text that a template puts around a turn. There is no tokenizer here, so text is compared in
// pieces: a tag such as <|im_end|> or [INST], a word, or any other byte.
namespace shoal::text::chat {

// The length of the longest run of whole pieces that both start with.
size_t shared_start(std::string_view a, std::string_view b);

// Where the model's own text starts in `turn`, given the generation prompt. `before` is all the text before
// the turn, where some templates put the header. Empty if the turn lacks the header.
std::optional<size_t> skip_header(std::string_view turn, std::string_view before, std::string_view prompt);

// Whether the text opens with something like "<|assistant|>" or "Assistant:".
bool opens_with_role(std::string_view text);

// How much of the text that follows an answer ends the turn; the rest leads on to the next one. That is
// up to the EOS token, else the first run of tags, else all of a plain-text ending.
size_t closer_size(std::string_view after_answer, std::string_view eos_token);

}  // namespace shoal::text::chat
