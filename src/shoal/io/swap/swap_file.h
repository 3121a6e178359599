#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shoal/core/file.h"

namespace shoal::swap {

// Direct I/O needs every offset, length and address to be a multiple of this.
inline constexpr int64_t kAlignment = 4096;

// A temporary file for NVMe offload that bypasses the page cache. It has no name, so jobs can share a folder
// and it disappears with the process. Regions that were never written read as zeros.
class SwapFile {
 public:
  // Creates the folder if it is missing. A folder that cannot be used is an InputError.
  explicit SwapFile(fs::path folder);

  // Returns the offset of a new region. It can be used after the next secure_space().
  int64_t reserve(int64_t bytes);

  // Allocates disk blocks for all regions, so that later writes cannot fail. A full disk is an InputError.
  void secure_space();

  // Any number of threads may call these at once.
  void read(int64_t offset, std::span<std::byte> into) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;

 private:
  fs::path folder_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

}  // namespace shoal::swap
