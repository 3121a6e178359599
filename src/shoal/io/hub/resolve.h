#pragma once

#include <string>

#include "shoal/core/file.h"

namespace shoal::hub {

enum class Needs {
  Metadata,  // The configs, the tokenizer and the chat templates.
  Weights,   // Those and the weights, or a PEFT adapter's.
};

// The folder that holds a model. A folder is returned as it is. A hub name, `owner/name` with an optional
// `@revision`, is downloaded into the Hugging Face cache. Every rank may call this at once: one downloads
// each file, and all get the same snapshot.
fs::path resolve_model(const std::string& folder_or_name, Needs needs);

// Whether a file, named relative to a model's folder, belongs to its tokenizer, chat templates or generation
// settings: those that are downloaded with a model, and that an export should carry along.
bool is_companion_file(const std::string& name);

}  // namespace shoal::hub
