#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/file.h"

// Which files make up a model or adapter folder.
namespace shoal::models {

inline constexpr const char* kChatTemplate = "chat_template.jinja";
inline constexpr int64_t kMaxWeightFileBytes = 5'000'000'000;

// The tokenizer, chat templates and generation settings: from each file's name in its folder to its contents.
using AuxiliaryFiles = std::map<fs::path, std::string>;

bool is_chat_template(const fs::path& name);

AuxiliaryFiles read_auxiliary_files(const fs::path& folder);

bool has_tokenizer(const fs::path& folder);

// Returns the adapter's chat template if it has one, unless `text_folder`, from which the tokenizer is read,
// has the same.
std::optional<fs::path> adapters_chat_template(const fs::path& adapter, const fs::path& text_folder);

// Replaces the base's files with an adapter's. If the adapter has a tokenizer, all of the base's tokenizer
// files and templates are dropped, since loaders would mix the two.
void overlay_auxiliary_files(AuxiliaryFiles& base, const fs::path& adapter);

void write_auxiliary_files(const fs::path& folder, const AuxiliaryFiles& auxiliary_files);

// The config and weight files of a model or adapter in the folder, by their exact standard names. A broken
// link counts too.
std::vector<fs::path> weight_and_config_files(const fs::path& folder);

// Those and the auxiliary files: everything that writing a model there could replace.
std::vector<fs::path> model_files(const fs::path& folder);

// Creates the folder if need be. Refuses a checkpoint, a folder that cannot be written, and one that is among
// the `sources` being read.
void prepare_destination(const fs::path& folder, const std::vector<fs::path>& sources);

}  // namespace shoal::models
