#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/file.h"

// Checks on the names of weight files, for both local folders and hub repositories.
namespace shoal::hub {

inline constexpr std::string_view kGgufRemedy =
    "GGUF, which cannot be read; name the model that it was converted from, to which generating can apply "
    "--quantize";

// Whether an untrusted relative path stays inside the folder that it is joined to.
bool stays_inside(std::string_view relative_path);

// Reads a safetensors index: each shard's file name, which is validated, and its tensor names.
std::map<std::string, std::vector<std::string>> read_weight_map(const fs::path& index);

// Whether the name is that of a weights file, in any format.
bool holds_weights(const fs::path& file);

// Explains why `source`, which has these `files`, lacks both STEM.safetensors and an index.
[[noreturn]] void reject_missing_weights(const std::string& source, const std::string& stem,
                                         const std::vector<std::string>& files);

}  // namespace shoal::hub
