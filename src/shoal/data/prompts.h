#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shoal/base/file.h"

namespace shoal::data {

struct PromptOptions {
  fs::path model_folder;                   // Its tokenizer and chat template load only when a row needs them.
  std::optional<int64_t> vocabulary_size;  // If given, an id outside it is an error.
  std::optional<fs::path> chat_template;
  bool chat = false;  // A `prompt` string is a user's turn, not plain text.
};

// The ids that generation feeds the model for each row of `prompt`, `messages` or `input_ids`.
// A prompt may have no ids. The file may be a pipe.
std::vector<std::vector<int32_t>> read_prompts(const fs::path& file, const PromptOptions& options);

}  // namespace shoal::data
