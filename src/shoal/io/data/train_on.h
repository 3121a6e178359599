#pragma once

#include <array>
#include <string_view>

#include "shoal/core/strings.h"

namespace shoal::data {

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
