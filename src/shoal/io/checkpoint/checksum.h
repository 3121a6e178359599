#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shoal/core/file.h"

struct XXH3_state_s;

namespace shoal::checkpoint {

// A streaming XXH3 hash of 64 bits, with seed 0.
class Checksum {
 public:
  Checksum();
  void add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// Formats a checksum as 16 lower-case hexadecimal digits.
std::string hexadecimal(uint64_t checksum);

// A file's entry in a checkpoint's manifest.
struct FileRecord {
  std::string name;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// Reads the whole file, through a small buffer.
FileRecord record_of(const fs::path& file);

}  // namespace shoal::checkpoint
