#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shoal/core/error.h"

namespace shoal::hub {

// Reads fields in order from bytes that must outlive it. Reading past the end throws an InputError with
// `complaint`.
class ByteReader {
 public:
  ByteReader(std::string_view bytes, std::string complaint)
      : rest_(bytes), complaint_(std::move(complaint)) {}

  bool empty() const { return rest_.empty(); }
  size_t size() const { return rest_.size(); }

  std::string_view take(uint64_t count) {
    require(count <= rest_.size(), complaint_);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  // Returns the next line without its newline.
  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  // Reads an unsigned little-endian number of at most 8 bytes.
  uint64_t number(uint64_t width) {
    const std::string_view bytes = take(width);
    uint64_t value = 0;
    for (size_t i = 0; i < width; ++i) value |= uint64_t{static_cast<uint8_t>(bytes[i])} << (8 * i);
    return value;
  }

 private:
  std::string_view rest_;
  std::string complaint_;
};

}  // namespace shoal::hub
