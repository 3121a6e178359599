#include "shoal/training/trainer/objective.h"

#include <cmath>
#include <iomanip>

#include "shoal/core/log.h"
#include "shoal/training/objectives/preference.h"
#include "shoal/training/objectives/sft.h"
#include "shoal/training/trainer/grpo_setup.h"

namespace shoal::trainer {
namespace {

using enum data::ObjectiveKind;

// TRL's default for all of its trainers but SFT's.
constexpr double kPostTrainingRate = 1e-6;

// A flag that only some objectives use.
struct FlagUse {
  const char* flag;
  std::vector<data::ObjectiveKind> objectives;
};

std::vector<FlagUse> flag_uses() {
  return {{"--beta", {Dpo, Kto, Grpo}},
          {"--generations", {Grpo}},
          {"--max-new-tokens", {Grpo}},
          {"--temperature", {Grpo}},
          {"--reward", {Grpo}},
          {"--reward-exact", {Grpo}},
          {"--reward-number", {Grpo}},
          {"--reward-regex", {Grpo}},
          {"--reward-timeout", {Grpo}},
          {"--desirable-weight", {Kto}},
          {"--undesirable-weight", {Kto}},
          {"--train-on", {Sft}},
          // As in TRL, a model that is compared with a reference runs without dropout.
          {"--lora-dropout", {Sft}}};
}

void refuse_unused_flags(const TrainOptions& options) {
  for (const auto& [flag, objectives] : flag_uses()) {
    if (!options.is_given(flag) || std::ranges::count(objectives, options.rows.objective) > 0) continue;
    std::vector<std::string> names;
    names.reserve(objectives.size());
    for (const data::ObjectiveKind kind : objectives) names.emplace_back(name_of(kind));
    reject(flag, " is for --objective ", join(names, " or "), ", but the objective is ",
           name_of(options.rows.objective), "; leave it out, or change --objective");
  }
}

void require_above_zero(const char* flag, double value) {
  require(value > 0 && std::isfinite(value), flag, " is ", value, ", but it must be above 0");
}

// KTO's paper advises that the desirable rows together weigh 1 to 4/3 times as much as the others.
void warn_of_uneven_labels(const ObjectiveOptions& objective, const data::Dataset& rows) {
  const int64_t desirable = rows.counts().desirable_rows, undesirable = rows.size() - desirable;
  if (desirable == 0 || undesirable == 0) {
    return log_warning("every row's label is ", desirable > 0 ? "true" : "false",
                       ", but KTO learns best from both kinds");
  }
  const double even =
      objective.undesirable_weight * static_cast<double>(undesirable) / static_cast<double>(desirable);
  // A held-out split leaves even data slightly uneven, which deserves no warning.
  constexpr double kLeast = 0.9, kMost = 1.5;
  if (objective.desirable_weight >= kLeast * even && objective.desirable_weight <= kMost * even) return;
  log_warning(desirable, " rows are desirable and ", undesirable,
              " are not, so one kind outweighs the other; --desirable-weight ", std::setprecision(3), even,
              " would balance them");
}

std::unique_ptr<engine::Objective> make_preference(const ObjectiveParts& parts,
                                                   const objectives::PolicyModel& policy,
                                                   std::unique_ptr<objectives::PreferenceLoss> loss) {
  const int64_t seq_len = row_length_limit(parts.options.rows, parts.model.config());
  return std::make_unique<objectives::Preference>(
      objectives::RowScorer(policy, parts.rows, seq_len), std::move(loss),
      objectives::PreferenceOptions{parts.is_evaluation, parts.start.is_base() && policy.has_base(),
                                    parts.obey_stop_signal});
}

}  // namespace

void apply_objective(TrainOptions& options) {
  refuse_unused_flags(options);
  if (options.rows.objective == Sft) return;
  options.flags.default_lr = {kPostTrainingRate, concat("default for ", name_of(options.rows.objective))};
  if (options.rows.objective == Grpo) return apply_grpo(options);
  require_above_zero("--beta", options.objective.beta);
  require_above_zero("--desirable-weight", options.objective.desirable_weight);
  require_above_zero("--undesirable-weight", options.objective.undesirable_weight);
}

Json describe_objective(const TrainOptions& options) {
  if (options.rows.objective == Sft) return Json::object();
  const ObjectiveOptions& objective = options.objective;
  Json described = {{"objective", name_of(options.rows.objective)}, {"beta", objective.beta}};
  if (options.rows.objective == Kto) {
    described.update({{"desirable_weight", objective.desirable_weight},
                      {"undesirable_weight", objective.undesirable_weight}});
  }
  if (options.rows.objective == Grpo) described.update(describe_grpo(objective));
  return described;
}

std::vector<std::pair<std::string, std::string>> objective_settings(const TrainOptions& options) {
  const Json described = describe_objective(options);
  std::vector<std::pair<std::string, std::string>> settings;
  for (const auto& [name, value] : described.items()) {
    if (value.empty() || (name == "reward_programs" && value == 0)) continue;
    settings.emplace_back(name, value.is_string() ? value.get<std::string>() : value.dump());
  }
  return settings;
}

void check_objective(const TrainOptions& options, const data::Dataset& rows,
                     std::optional<int64_t> step_rows) {
  if (options.rows.objective != Kto) return;
  require(
      step_rows != 1,
      "a step has one row, but KTO takes its baseline from the other rows of a step; give --micro-batch or "
      "--grad-accum 4 or more, or --batch-tokens");
  warn_of_uneven_labels(options.objective, rows);
}

std::unique_ptr<engine::Objective> make_objective(const ObjectiveParts& parts) {
  const TrainOptions& options = parts.options;
  if (options.rows.objective == Grpo) return make_grpo(parts);
  const objectives::PolicyModel policy{parts.model.decoder(), parts.engine, options.activation_checkpointing};
  const ObjectiveOptions& objective = options.objective;
  if (options.rows.objective == Dpo)
    return make_preference(parts, policy, objectives::dpo_loss(objective.beta));
  if (options.rows.objective == Kto) {
    return make_preference(parts, policy,
                           objectives::kto_loss(parts.rows, objective.beta, objective.desirable_weight,
                                                objective.undesirable_weight));
  }
  return std::make_unique<objectives::Sft>(policy, parts.rows, options.model.seed);
}

}  // namespace shoal::trainer
