#include "shoal/training/trainer/grpo_setup.h"

#include <cmath>

#include "shoal/training/objectives/grpo.h"

namespace shoal::trainer {
namespace {

void check_rows_for_rewards(const rewards::RewardOptions& options, const data::Dataset& rows) {
  for (int64_t row = 0; row < rows.size(); ++row) {
    try {
      rewards::check_row(options, rows.prompt(row).fields);
    } catch (const InputError& error) {
      reject(rows.location(row), ": ", error.what());
    }
  }
}

// A packed copy of the starting model, for a run whose own model cannot stand in for it. It keeps even a new
// adapter, which changes nothing yet, so that it rounds as the sampler does.
std::unique_ptr<const models::Model> open_reference(const ObjectiveParts& parts) {
  models::ModelOptions options = parts.start.options();
  const nn::PackedFormat format =
      options.tuning.packed_base.value_or(nn::sampling_format(parts.settings.dtype));
  options.trainers = nullptr;
  auto reference = std::make_unique<models::Model>(options);
  reference->pack(format);
  return reference;
}

}  // namespace

void apply_grpo(TrainOptions& options) {
  ObjectiveOptions& objective = options.objective;
  if (!options.is_given("--beta")) objective.beta = 0;
  require(objective.beta >= 0 && std::isfinite(objective.beta), "--beta is ", objective.beta,
          ", but it must be 0 or more");
  require(objective.generations >= 2, "--generations is ", objective.generations,
          ", but GRPO compares a prompt's samples with each other; give 2 or more");
  require(std::isnormal(static_cast<float>(objective.temperature)) && objective.temperature > 0,
          "--temperature is ", objective.temperature, ", but it must be above 0, so that the samples differ");
  require(!options.flags.batch_tokens,
          "--batch-tokens cannot count samples that are yet to be drawn; in GRPO, give a step's prompts as "
          "--micro-batch and --grad-accum");
  require(!options.is_given("--reward-timeout") || !objective.rewards.commands.empty(),
          "--reward-timeout is for the program of --reward; leave it out");
  options.rows.max_new_tokens = objective.max_new_tokens;
}

Json describe_grpo(const ObjectiveOptions& objective) {
  const rewards::RewardOptions& rewards = objective.rewards;
  return {{"generations", objective.generations},  {"max_new_tokens", objective.max_new_tokens},
          {"temperature", objective.temperature},  {"reward_programs", rewards.commands.size()},
          {"reward_exact", rewards.exact_columns}, {"reward_number", rewards.number_columns},
          {"reward_regex", rewards.patterns}};
}

models::ModelOptions with_shared_base(const TrainOptions& options, DType dtype) {
  models::ModelOptions model = options.model;
  if (options.rows.objective == data::ObjectiveKind::Grpo && (model.tuning.lora || model.adapter)) {
    model.tuning.packed_base = nn::sampling_format(dtype);
  }
  return model;
}

rewards::Reward start_rewards(const rewards::RewardOptions& options, const data::Dataset& rows,
                              const data::Dataset* eval_rows, comm::Communicator& world,
                              const std::function<bool()>& stop_requested) {
  if (options.empty()) return {};
  rewards::Reward reward;
  if (world.rank() == 0) {
    check_rows_for_rewards(options, rows);
    if (eval_rows != nullptr) check_rows_for_rewards(options, *eval_rows);
    reward = rewards::make_reward(options, stop_requested);
  }
  world.await(/*root=*/0, "starting the rewards");
  return reward;
}

std::unique_ptr<engine::Objective> make_grpo(const ObjectiveParts& parts) {
  const TrainOptions& options = parts.options;
  const ObjectiveOptions& objective = options.objective;
  const objectives::PolicyModel policy{parts.model.decoder(), parts.engine, options.activation_checkpointing};
  const bool needs_copy =
      objective.beta > 0 && !parts.is_evaluation && !(parts.start.is_base() && policy.has_base());
  objectives::GrpoSampler sampler(parts.model, parts.engine, parts.rows, parts.reward,
                                  {.generations = objective.generations,
                                   .max_new_tokens = objective.max_new_tokens,
                                   .temperature = static_cast<float>(objective.temperature),
                                   .seed = options.model.seed,
                                   .dtype = parts.settings.dtype,
                                   .stop_requested = parts.stop_requested,
                                   .obey_stop_signal = parts.obey_stop_signal},
                                  needs_copy ? open_reference(parts) : nullptr);
  return std::make_unique<objectives::Grpo>(policy, std::move(sampler), objective.beta,
                                            parts.settings.wall_clock_breakdown);
}

}  // namespace shoal::trainer
