#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/core/strings.h"

// The objectives, and the rows that each trains on. Those of SFT are Samples. A prompt or a completion has
// at least one token.
namespace shoal::data {

enum class ObjectiveKind { Sft, Dpo, Kto, Grpo };

// The values of --objective, which checkpoints hold too.
inline constexpr std::array<std::string_view, 4> kObjectiveNames = {"sft", "dpo", "kto", "grpo"};

inline std::string_view name_of(ObjectiveKind kind) { return kObjectiveNames.at(static_cast<size_t>(kind)); }

inline ObjectiveKind parse_objective(std::string_view name) {
  for (size_t index = 0; index < kObjectiveNames.size(); ++index) {
    if (kObjectiveNames[index] == to_lower(name)) return static_cast<ObjectiveKind>(index);
  }
  reject("--objective is \"", name, "\"; use one of ", join(kObjectiveNames));
}

// TRL's default for the longest reply that GRPO samples.
inline constexpr int64_t kDefaultMaxNewTokens = 512;

// A row of DPO. The prompt and either reply fit in seq_len tokens together.
struct PreferencePair {
  std::vector<int32_t> prompt, chosen, rejected;
};

// A row of KTO. The prompt and the completion fit in seq_len tokens together.
struct LabelledCompletion {
  std::vector<int32_t> prompt, completion;
  bool desirable = false;
  bool is_half_of_pair = false;  // It was made from a row of DPO, whose other reply is the row beside it.
};

// A row of GRPO. The prompt leaves room in seq_len for DataOptions::max_new_tokens more.
struct PromptRow {
  std::vector<int32_t> prompt;
  Json fields;  // The row as its file has it, for the rewards.
};

// The lengths of a row's parts, in tokens. DPO has two completions, KTO one and GRPO none. The rest are 0.
struct PartLengths {
  int64_t completion_tokens() const { return completions[0] + completions[1]; }
  int64_t tokens() const { return prompt + completion_tokens(); }

  int64_t prompt = 0;
  std::array<int64_t, 2> completions{};
};

}  // namespace shoal::data
