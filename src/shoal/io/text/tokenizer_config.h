#pragma once

#include <map>
#include <string>

#include "shoal/core/file.h"
#include "shoal/core/json.h"

namespace shoal::text {

// A model's named special tokens, as in "bos_token" -> "<s>", from tokenizer_config.json and
// special_tokens_map.json. Either file may be absent, and tokens set to null are left out.
std::map<std::string, std::string> read_special_tokens(const fs::path& model_folder);

// One of those files, or an empty object if it is absent.
Json read_tokenizer_settings(const fs::path& path);

// Mistral Small 3.1's tokenizer.json splits words by a pattern that the model was not trained with. This puts
// in the right one where transformers does: if the tokenizer's `settings` ask for it, and transformers 4
// wrote the model. Returns whether it has.
bool fix_mistral_regex(LargeJson& file, const Json& settings, const Json& model_config);

// Makes an exported model tokenize in transformers as it did in training. Shoal follows tokenizer.json, but a
// named class such as GPT2Tokenizer replaces the file's normalizer and pre-tokenizer. This edits
// tokenizer_config.json so that AutoTokenizer follows the file too. `files` maps the names of the files about
// to be written to their contents.
void pin_tokenizer(std::map<fs::path, std::string>& files, const Json& model_config);

}  // namespace shoal::text
