#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/file.h"

// What reading a folder of weights and downloading one have in common.
namespace shoal::hub {

inline constexpr std::string_view kGgufRemedy =
    "GGUF, which cannot be read; name the model that it was converted from, to which generating can apply "
    "--quantize";

// Whether a name from a file or a reply can be joined to a folder without leading out of it.
bool stays_inside(std::string_view relative_path);

// The shards that an index names, each with its tensors. Every shard stays inside the index's folder.
std::map<std::string, std::vector<std::string>> read_weight_map(const fs::path& index);

// Whether the name is that of a weights file, in any format.
bool holds_weights(const fs::path& file);

// `source` has no STEM.safetensors and no index. The remedy depends on the files that it does have.
[[noreturn]] void reject_missing_weights(const std::string& source, const std::string& stem,
                                         const std::vector<std::string>& files);

}  // namespace shoal::hub
