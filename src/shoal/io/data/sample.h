#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shoal::data {

inline constexpr int32_t kIgnoredLabel = -100;

// One row as tokens. The vectors have the same length. Labels are unshifted: labels[i] is predicted from the
// ids before i, so labels[0] never is.
struct Sample {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

// The number of labels that count in the loss.
inline int64_t supervised_tokens(const Sample& sample) {
  if (sample.labels.empty()) return 0;
  return std::count_if(sample.labels.begin() + 1, sample.labels.end(),
                       [](int32_t label) { return label != kIgnoredLabel; });
}

}  // namespace shoal::data
