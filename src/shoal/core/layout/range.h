#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shoal::layout {

// The half-open interval [begin, end), usually of the elements of a flattened tensor.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end == begin; }
  bool operator==(const Range&) const = default;

  // The intersection. Even an empty result lies within this range, so its `begin` is a valid offset.
  Range overlap(const Range& other) const {
    return {std::clamp(other.begin, begin, end), std::clamp(other.end, begin, end)};
  }
};

// Tensors are loaded, updated and saved in chunks, so that no staging buffer grows with the largest tensor.
inline constexpr int64_t kChunkElements = 1 << 21;

inline std::vector<Range> chunks_of(const Range& range) {
  std::vector<Range> chunks;
  for (int64_t at = range.begin; at < range.end; at += kChunkElements) {
    chunks.push_back({at, std::min(range.end, at + kChunkElements)});
  }
  return chunks;
}

}  // namespace shoal::layout
