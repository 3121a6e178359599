#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/io/hub/safetensors.h"

namespace shoal::hub {

// The files from which the weights of that stem are read: one file, or the index of its shards. The earlier
// ones are preferred, and the first kSafetensorsForms are safetensors.
std::array<std::string, 4> weight_file_names(const std::string& stem = "model");
inline constexpr size_t kSafetensorsForms = 2;

inline bool is_weight_index(const std::string& name) { return name.ends_with(".index.json"); }

// Reads the tensors of a model folder from the first of its weight_file_names. A quantized model shows the
// tensors of the plain one. The constructor validates every file. See SafetensorsReader for the methods.
class WeightFiles {
 public:
  explicit WeightFiles(const fs::path& folder, const std::string& stem = "model");

  const Metadata& metadata() const { return metadata_; }
  std::vector<std::string> names() const;
  const StoredTensor* find(const std::string& name) const;
  void read(const std::string& name, int64_t first_element, std::span<std::byte> into) const;

  // Describes a tensor of any dtype as an unquantized model stores it. It must exist.
  StoredTensor unquantized(const std::string& name) const;

 private:
  const TensorSource& source_of(const std::string& name) const;
  TensorSources open_file(const fs::path& file);
  void add_shards(const fs::path& index);

  fs::path folder_;
  Metadata metadata_;  // That of the first file.
  TensorSources sources_;
};

// Whether the folder has weights in any format. Unreadable formats count too, so that such a folder is never
// mistaken for a bare config.json and given random weights.
bool has_weights(const fs::path& folder);

struct PlannedFile {
  std::string name;
  std::vector<StoredTensor> tensors;
};

// Divides the tensors, in order, among STEM.safetensors or STEM-00001-of-0000N.safetensors and so on. A
// file's data exceeds `max_bytes` only if a single tensor does.
std::vector<PlannedFile> plan_weight_files(std::span<const StoredTensor> tensors, int64_t max_bytes,
                                           const std::string& stem = "model");

// The name and contents of the index, which is needed when there are several files.
std::string weight_index_name(const std::string& stem = "model");
std::string weight_index_text(std::span<const PlannedFile> files);

inline constexpr std::string_view kGgufRemedy =
    "GGUF, which cannot be read; name the model that it was converted from, to which generating can apply "
    "--quantize";

// Whether an untrusted relative path stays inside the folder that it is joined to.
bool stays_inside(std::string_view relative_path);

// Reads an index: each shard's file name, which is validated, and its tensor names.
std::map<std::string, std::vector<std::string>> read_weight_map(const fs::path& index);

// Whether the name is that of a weights file, in any format.
bool holds_weights(const fs::path& file);

// Explains why `source`, which has these `files`, has none of the weight_file_names.
[[noreturn]] void reject_missing_weights(const std::string& source, const std::string& stem,
                                         const std::vector<std::string>& files);

}  // namespace shoal::hub
