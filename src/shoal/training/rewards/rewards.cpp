#include "shoal/training/rewards/rewards.h"

#include <cmath>
#include <utility>

#include "shoal/core/strings.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/text/tokenizer/pattern.h"
#include "shoal/io/text/tokenizer/unicode.h"
#include "shoal/training/rewards/decimal.h"
#include "shoal/training/rewards/program.h"

namespace shoal::rewards {
namespace {

// The column's text, or its number or boolean as JSON spells it.
std::string answer_in(const Json& row, const std::string& column, std::string_view flag) {
  const Json* value = data::find_field(row, column);
  if (value == nullptr) {
    reject(flag, " needs \"", column, "\" in every row, but this one has ", data::field_names(row));
  }
  if (value->is_structured())
    reject(flag, " needs text or a number in \"", column, "\", not ", excerpt(*value));
  return value->is_string() ? std::string(trimmed(value->get_ref<const std::string&>())) : value->dump();
}

std::string exact_answer(const Json& row, const std::string& column) {
  return answer_in(row, column, "--reward-exact");
}

Decimal numeric_answer(const Json& row, const std::string& column) {
  const std::string answer = answer_in(row, column, "--reward-number");
  // GSM8K and its like put the number after a worked solution.
  constexpr std::string_view kMark = "####";
  const size_t mark = answer.rfind(kMark);
  const std::optional<Decimal> number = parse_decimal(
      trimmed(std::string_view(answer).substr(mark == std::string::npos ? 0 : mark + kMark.size())));
  if (!number) {
    reject("--reward-number needs a number such as -1,200.5 in \"", column, "\", not ", excerpt(answer),
           "; --reward-exact compares text");
  }
  return *number;
}

// Gives 1 to each sample that passes the test, and 0 to the others.
Reward reward_if(std::function<bool(const Sample&)> passes) {
  return [passes = std::move(passes)](std::span<const Sample> samples) {
    std::vector<double> rewards;
    rewards.reserve(samples.size());
    for (const Sample& sample : samples) {
      try {
        rewards.push_back(passes(sample) ? 1 : 0);
      } catch (const InputError& error) {
        throw RewardError(concat(sample.name, ": ", error.what()));
      }
    }
    return rewards;
  };
}

Reward sum_of(std::vector<Reward> rewards) {
  return [rewards = std::move(rewards)](std::span<const Sample> samples) {
    std::vector<double> sums(samples.size());
    for (const Reward& reward : rewards) {
      const std::vector<double> values = reward(samples);
      for (size_t index = 0; index < sums.size(); ++index) {
        sums[index] += values[index];
        if (std::isfinite(sums[index])) continue;
        throw RewardError(concat(samples[index].name, ": its rewards add up to ", sums[index]));
      }
    }
    return sums;
  };
}

}  // namespace

void check_row(const RewardOptions& options, const Json& row) {
  for (const std::string& column : options.exact_columns) exact_answer(row, column);
  for (const std::string& column : options.number_columns) numeric_answer(row, column);
}

Reward make_reward(const RewardOptions& options, const std::function<bool()>& stop_requested) {
  require(options.timeout_seconds > 0, "--reward-timeout is ", options.timeout_seconds,
          ", but must be above 0");
  std::vector<Reward> rewards;
  rewards.reserve(options.exact_columns.size() + options.number_columns.size() + options.patterns.size() +
                  options.commands.size());
  for (const std::string& column : options.exact_columns) {
    rewards.push_back(reward_if([column](const Sample& sample) {
      return trimmed(sample.completion) == exact_answer(*sample.row, column);
    }));
  }
  for (const std::string& column : options.number_columns) {
    rewards.push_back(reward_if([column](const Sample& sample) {
      return last_decimal_in(sample.completion) == numeric_answer(*sample.row, column);
    }));
  }
  for (const std::string& pattern : options.patterns) {
    require(!pattern.empty(), "--reward-regex is empty, so every reply would match it");
    rewards.push_back(reward_if([is_found = text::python_search(pattern)](const Sample& sample) {
      return is_found(text::replace_invalid_utf8(sample.completion));
    }));
  }
  for (const std::string& command : options.commands) {
    rewards.push_back(program_reward(command, options.timeout_seconds, stop_requested));
  }
  return sum_of(std::move(rewards));
}

}  // namespace shoal::rewards
