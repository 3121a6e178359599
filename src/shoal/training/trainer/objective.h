#pragma once

#include <functional>
#include <memory>

#include "shoal/training/engine/train_engine.h"
#include "shoal/training/trainer/starting_model.h"

// The one place that knows which objectives there are, and what each asks of a run.
namespace shoal::trainer {

// Refuses a flag that the objective does not use, and sets the defaults that follow from it.
void apply_objective(TrainOptions& options);

// The objective and its settings by name, for checkpoints. For SFT it is empty.
Json describe_objective(const TrainOptions& options);

// The same as people see it: as text, and without the kinds of reward that the run does not use.
std::vector<std::pair<std::string, std::string>> objective_settings(const TrainOptions& options);

// Refuses a batch, or warns of data, with which the objective cannot learn well. `step_rows` is empty with
// --batch-tokens.
void check_objective(const TrainOptions& options, const data::Dataset& rows,
                     std::optional<int64_t> step_rows);

// What an objective is made from. The references outlive it.
struct ObjectiveParts {
  const TrainOptions& options;
  models::Model& model;
  engine::TrainEngine& engine;
  const data::Dataset& rows;
  bool is_evaluation;  // A run has one objective for its training rows, and another for these.
  const StartingModel& start;
  // Collective. Throws an engine::Interruption if any rank has had a stop signal.
  std::function<void()> obey_stop_signal;
  std::function<bool()> stop_requested;  // Whether this rank has had one.
  const config::TrainSettings& settings;
  const rewards::Reward& reward;  // See start_rewards.
};

std::unique_ptr<engine::Objective> make_objective(const ObjectiveParts& parts);

}  // namespace shoal::trainer
