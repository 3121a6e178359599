#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "shoal/models/metadata.h"
#include "shoal/training/trainer/evaluation.h"
#include "shoal/training/trainer/objective.h"
#include "shoal/training/trainer/output_folder.h"
#include "shoal/training/trainer/reporter.h"
#include "shoal/training/trainer/steps.h"

namespace shoal::trainer {

// One run of `shoal train`: it feeds a TrainEngine with rows, and reports, evaluates and saves. Every rank
// makes one from the same options.
class Run {
 public:
  // Checks all input, then loads the model or the newest checkpoint.
  Run(TrainOptions options, const std::shared_ptr<comm::Communicator>& world);

  // Leaves a model or adapter in the output folder, and returns 0. If `stop_signal` gives a signal's number
  // on any rank, all finish the step, leave any evaluation for later, save a checkpoint and return that
  // number. An objective's engine::Interruption also saves one.
  int train(std::function<int()> stop_signal);

 private:
  // What all ranks agree on after a step.
  struct StepEnd {
    int signal;
    bool is_save_overdue;
  };

  // These are in run_setup.cpp.
  data::Dataset read_training_rows();
  std::optional<Evaluation> read_evaluation_rows() const;
  models::Model open_model();
  models::ModelOptions model_options() const;
  void resume_data(const Json& state);
  void resume_evaluation(const Json& state);
  void start_engine();
  void load_weights(const models::Model& source);
  void load_starting_weights(models::ModelOptions start);
  void resume_engine();
  void make_objectives();
  void run_starting_model();

  void obey_stop_signal();
  void prepare_steps();
  void announce() const;
  void evaluate_at_start();
  int take_steps();
  StepReport take_step();
  int stop(const engine::Interruption& interruption);
  bool is_at_end() const { return engine_->state().steps >= total_steps_; }
  bool is_due(const Interval& every) const;
  std::string step_name() const;
  const Evaluated& evaluate();
  std::optional<engine::Interruption> evaluate_if_due(StepReport& step);
  StepEnd agree_on_end(StepReport& step, int64_t own_peak_bytes);
  void end_report(report::Outcome::Status status, const std::string& error = "");

  // These are in run_saving.cpp.
  void save_if_best();
  void save_result();
  void save_checkpoint_if_due(bool is_overdue);
  void save_checkpoint(bool automatic);

  TrainOptions options_;
  std::shared_ptr<comm::Communicator> world_;
  config::Resolved config_;
  config::TrainSettings settings_;
  parallel::ProcessGroups groups_;
  OutputFolder output_;
  models::ModelMetadata metadata_;
  RowReader reader_;
  data::Dataset data_;
  std::optional<Evaluation> evaluation_;
  Steps steps_;
  std::function<int()> stop_signal_ = [] { return 0; };  // Until train() is called.
  rewards::Reward reward_;  // It starts before the model is opened, which may take long.
  models::Model model_;
  StartingModel start_;
  std::optional<checkpoint::CheckpointManager::Found> resumed_;
  Json saved_settings_;  // What this run's checkpoints record; see saved_settings.h.
  // It is made last, so that bad input is refused before any weight is read.
  std::optional<engine::TrainEngine> engine_;
  std::unique_ptr<engine::Objective> objective_, eval_objective_;  // The second is null without evaluation.

  // These are set once train() is called.
  int64_t total_steps_ = 0;
  bool saves_last_step_ = false;
  int64_t saved_step_ = 0;                           // Of the newest checkpoint.
  std::chrono::steady_clock::time_point last_save_;  // Or else the start of the first step.
  std::optional<Reporter> reporter_;                 // Only on rank 0.
};

}  // namespace shoal::trainer
