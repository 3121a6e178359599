#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shoal::layout {

// Consecutive elements of a flattened tensor.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end == begin; }
  bool operator==(const Range&) const = default;

  // Always inside this range, also when empty.
  Range overlap(const Range& other) const {
    return {std::clamp(other.begin, begin, end), std::clamp(other.end, begin, end)};
  }
};

// Work on a tensor goes chunk by chunk, so that no buffer has to grow with the largest tensor.
inline constexpr int64_t kChunkElements = 1 << 21;

inline std::vector<Range> chunks_of(const Range& range) {
  std::vector<Range> chunks;
  for (int64_t at = range.begin; at < range.end; at += kChunkElements) {
    chunks.push_back({at, std::min(range.end, at + kChunkElements)});
  }
  return chunks;
}

}  // namespace shoal::layout
