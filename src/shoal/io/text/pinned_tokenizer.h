#pragma once

#include <map>
#include <string>

#include "shoal/core/json.h"

namespace shoal::text {

// Shoal follows tokenizer.json, but a named class in transformers, such as GPT2Tokenizer, replaces its
// normalizer and pre-tokenizer. This rewrites tokenizer_config.json so that AutoTokenizer follows the file
// too. `files` are those of a folder about to be written, from name to contents; `model_config` is its
// config.json.
void pin_tokenizer(std::map<fs::path, std::string>& files, const Json& model_config);

}  // namespace shoal::text
