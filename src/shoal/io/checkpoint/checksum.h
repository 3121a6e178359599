#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shoal/core/file.h"

struct XXH3_state_s;

namespace shoal::checkpoint {

// XXH3, 64 bits, seed 0.
class Checksum {
 public:
  Checksum();
  void add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// As 16 lower-case digits.
std::string hexadecimal(uint64_t checksum);

struct FileRecord {
  std::string name;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// Reads the whole file, through a small buffer.
FileRecord record_of(const fs::path& file);

}  // namespace shoal::checkpoint
