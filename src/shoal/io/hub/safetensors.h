#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/dtype.h"
#include "shoal/core/file.h"

namespace shoal::hub {

using Metadata = std::map<std::string, std::string>;

// A tensor's entry in a safetensors header.
struct StoredTensor {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype;

  int64_t elements() const;
  int64_t bytes() const { return elements() * bytes_of(dtype); }
  bool operator==(const StoredTensor&) const = default;
};

// Reads one safetensors file, and validates its whole header on opening. It uses pread instead of mmap, so a
// rank's memory holds only the shards that it reads. Any number of threads may read at once.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const fs::path& file);

  // The tensors in fp32, fp16 and bf16, in the order of their data.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  const Metadata& metadata() const { return metadata_; }

  // Every name, sorted, whatever its dtype.
  std::vector<std::string> names() const;

  // Null if there is no such tensor. A tensor in another dtype, such as I64 or F8_E4M3, is an InputError.
  const StoredTensor* find(const std::string& name) const;

  // Fills `into` with consecutive elements of the flattened tensor, in its stored dtype.
  void read(const std::string& name, int64_t first_element, std::span<std::byte> into) const;

 private:
  struct Place {
    int64_t offset;               // From the start of the file.
    std::string dtype;            // As the file names it.
    std::optional<size_t> index;  // Into tensors_, if the dtype is supported.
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
