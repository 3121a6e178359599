#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shoal/core/strings.h"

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

// Which tokens count in the loss. A response is a completion, an assistant turn or a whole plain text.
enum class TrainOn { Responses, LastResponse, All };

// The values of --train-on, which checkpoints hold too.
inline constexpr std::array<std::string_view, 3> kTrainOnNames = {"responses", "last-response", "all"};

inline std::string_view name_of(TrainOn train_on) { return kTrainOnNames.at(static_cast<size_t>(train_on)); }

inline TrainOn parse_train_on(std::string_view name) {
  for (size_t index = 0; index < kTrainOnNames.size(); ++index) {
    if (kTrainOnNames[index] == to_lower(name)) return static_cast<TrainOn>(index);
  }
  reject("--train-on is \"", name, "\"; use one of ", join(kTrainOnNames));
}

}  // namespace shoal::data
