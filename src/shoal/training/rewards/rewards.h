#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/json.h"

// Scores the completions that GRPO samples. See docs/rewards.md.
namespace shoal::rewards {

struct Sample {
  const Json* row = nullptr;  // The fields of its row, which must outlive the call.
  std::string completion;     // Without special tokens. It may end within a character.
  std::vector<int32_t> completion_ids;
  std::string name;  // For messages, as in `sample 3 of "sums.jsonl" line 7`.
};

// A sample could not be scored. The message has the cause and the sample. The run should save and stop.
class RewardError : public Error {
 public:
  using Error::Error;
};

// Returns a number for each sample, in order.
using Reward = std::function<std::vector<double>(std::span<const Sample>)>;

// A sample's reward is the sum of all these.
struct RewardOptions {
  std::vector<std::string> commands;        // --reward
  std::vector<std::string> exact_columns;   // --reward-exact
  std::vector<std::string> number_columns;  // --reward-number
  std::vector<std::string> patterns;        // --reward-regex
  double timeout_seconds = 300;             // --reward-timeout: the longest wait for a program's next line.

  bool empty() const {
    return commands.empty() && exact_columns.empty() && number_columns.empty() && patterns.empty();
  }
};

// Throws an InputError if a built-in reward could not score the row, as when it lacks the column.
void check_row(const RewardOptions& options, const Json& row);

// Starts the programs, which run until the last copy of the result is destroyed or this process ends. A
// bad pattern or a program that cannot start is an InputError.
//
// The result gives finite numbers or throws a RewardError, and one thread may call it at a time. It also
// throws one soon after `stop_requested` turns true, if a program keeps it waiting.
Reward make_reward(const RewardOptions& options, const std::function<bool()>& stop_requested = {});

}  // namespace shoal::rewards
