#pragma once

#include <map>
#include <string>
#include <vector>

#include "shoal/io/hub/safetensors.h"

namespace shoal::hub {

// The tensors of a folder: STEM.safetensors, or else the shards that STEM.safetensors.index.json names.
// Every file is opened and checked at once. The methods mean what SafetensorsReader's do.
class WeightFiles {
 public:
  explicit WeightFiles(const fs::path& folder, const std::string& stem = "model");

  Metadata metadata() const { return files_.empty() ? Metadata() : files_.front().metadata(); }
  std::vector<std::string> names() const;
  const StoredTensor* find(const std::string& name) const;
  void read(const std::string& name, int64_t first_element, std::span<std::byte> into) const;

 private:
  void add_file(const fs::path& file);
  void add_shards(const fs::path& index);

  fs::path folder_;
  std::vector<SafetensorsReader> files_;
  std::map<std::string, size_t> file_of_;  // A tensor's name to its place in files_.
};

// Whether the folder has weights in any format. Those that WeightFiles refuses count too, so that a folder
// of them is never taken for a bare config.json.
bool has_weights(const fs::path& folder);

struct PlannedFile {
  std::string name;
  std::vector<StoredTensor> tensors;
};

// Cuts the list, in order, into STEM.safetensors or STEM-00001-of-0000N.safetensors and so on. A file's data
// exceeds `max_bytes` only where one tensor does.
std::vector<PlannedFile> plan_weight_files(std::span<const StoredTensor> tensors, int64_t max_bytes,
                                           const std::string& stem = "model");

// A plan of several files also needs an index, with this name and this text.
std::string weight_index_name(const std::string& stem = "model");
std::string weight_index_text(std::span<const PlannedFile> files);

}  // namespace shoal::hub
