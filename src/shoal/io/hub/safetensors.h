#pragma once

#include "shoal/io/hub/stored_tensor.h"

namespace shoal::hub {

using Metadata = std::map<std::string, std::string>;

// Reads one safetensors file, and validates its whole header on opening. It uses pread instead of mmap, so a
// rank's memory holds only the shards that it reads. Any number of threads may read at once.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const fs::path& file);

  // In the order of their data.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  const Metadata& metadata() const { return metadata_; }

  // Every name, sorted.
  std::vector<std::string> names() const;

  // Null if there is no such tensor. A tensor in another dtype, such as I64 or F8_E4M3, is an InputError.
  const StoredTensor* find(const std::string& name) const;

  // Fills `into` with consecutive elements of the flattened tensor, in its stored dtype.
  void read(const std::string& name, int64_t first_element, std::span<std::byte> into) const;

 private:
  struct Place {
    int64_t offset;  // From the start of the file.
    size_t index;    // Into tensors_.
  };

  File file_;
  Metadata metadata_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, Place> places_;
};

// The start of a safetensors file that stores these tensors in this order. transformers requires {"format":
// "pt"} in the metadata.
std::string safetensors_header(std::span<const StoredTensor> tensors, const Metadata& metadata);

}  // namespace shoal::hub
