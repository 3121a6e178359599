#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shoal/core/file.h"

namespace shoal::swap {

// Of every offset, length and address, as direct I/O needs.
inline constexpr int64_t kAlignment = 4096;

// Scratch space on a disk, past the page cache. The file has no name, so jobs can share a folder and nothing
// outlives the process. What has not been written reads as zeros.
class SwapFile {
 public:
  // Creates the folder if it is missing. A folder that cannot be used is an InputError.
  explicit SwapFile(fs::path folder);

  // Returns the offset of a new region. It can be used after the next secure_space().
  int64_t reserve(int64_t bytes);

  // Takes the blocks from the file system now, so that it cannot run out later. Too few is an InputError.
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
