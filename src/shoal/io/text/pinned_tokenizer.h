#pragma once

#include <map>
#include <string>

#include "shoal/core/json.h"

namespace shoal::text {

// Makes an exported model tokenize in transformers as it did in training. Shoal follows tokenizer.json, but a
// named class such as GPT2Tokenizer replaces the file's normalizer and pre-tokenizer. This edits
// tokenizer_config.json so that AutoTokenizer follows the file too. `files` maps the names of the files about
// to be written to their contents.
void pin_tokenizer(std::map<fs::path, std::string>& files, const Json& model_config);

}  // namespace shoal::text
