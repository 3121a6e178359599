#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shoal/core/file.h"
#include "shoal/io/data/encoder.h"

// Reads the prompts of `shoal generate` and the server.
namespace shoal::data {

struct PromptOptions {
  fs::path model_folder;  // Its tokenizer and chat template load only when a row needs them.
  std::optional<fs::path> chat_template;
  bool chat = false;  // A `prompt` string is a user's turn, not plain text.
};

// Whether encode_prompt() puts the row through the chat template.
bool is_chat(const Json& row, bool as_chat);

// The token ids of a row that has `prompt`, `messages` or `input_ids`. The result may be empty.
std::vector<int32_t> encode_prompt(const Json& row, const Encoder& encoder, bool as_chat);

// Encodes each row of a file, which may be a pipe.
std::vector<std::vector<int32_t>> read_prompts(const fs::path& file, const PromptOptions& options);

}  // namespace shoal::data
