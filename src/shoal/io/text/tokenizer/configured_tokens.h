#pragma once

#include "shoal/core/file.h"
#include "shoal/io/text/tokenizer/definition.h"

namespace shoal::text {

// Adds the tokens that the files beside tokenizer.json list, in transformers' order, which decides their ids.
void add_configured_tokens(const fs::path& model_folder, TokenizerDefinition& definition);

}  // namespace shoal::text
