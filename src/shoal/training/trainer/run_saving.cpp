// How a Run writes its checkpoints and its result.

#include "shoal/core/log.h"
#include "shoal/core/stopwatch.h"
#include "shoal/training/engine/checkpoints.h"
#include "shoal/training/trainer/run.h"
#include "shoal/training/trainer/saved_settings.h"

namespace shoal::trainer {

// The starting model is not written until it has won, so that it never replaces an earlier run's result in
// vain.
void Run::save_if_best() {
  if (!evaluation_ || !evaluation_->has_unsaved_best() || evaluation_->best()->step == 0) return;
  Stopwatch watch;
  engine::require_finite_weights(*engine_, step_name());
  if (reporter_) reporter_->sync();
  output_.save_result(model_, engine_->model(), evaluation_->describe_best());
  evaluation_->mark_best_saved();
  log_info("Saved ", step_name(), ", the best so far, to ", options_.output, " in ", in_seconds(watch.lap()));
}

void Run::save_result() {
  const std::optional<Evaluated> best = evaluation_ ? evaluation_->best() : std::nullopt;
  if (!best) {
    engine::require_finite_weights(*engine_, step_name());
    output_.save_result(model_, engine_->model());
  } else if (evaluation_->has_unsaved_best()) {
    load_starting_weights(model_options());
    output_.save_result(model_, engine_->model(), evaluation_->describe_best());
  }
  output_.finish();
  end_report(report::Outcome::Status::Finished);
  if (evaluation_) evaluation_->log_outcome();
  log_info("Wrote the ", model_.adapter_config() ? "adapter" : "model",
           best ? concat(" of step ", best->step) : "", " to ", options_.output);
}

void Run::save_checkpoint_if_due(bool is_overdue) {
  if (is_at_end()) {
    if (saves_last_step_) save_checkpoint(/*automatic=*/false);
  } else if (is_due(options_.save_every)) {
    save_checkpoint(/*automatic=*/false);
    output_.stop_if_full();
  } else if (is_overdue && engine_->state().scaler.state().hopeless_skips == 0) {
    save_checkpoint(/*automatic=*/true);
  }
}

void Run::save_checkpoint(bool automatic) {
  Stopwatch watch;
  const engine::TrainState& state = engine_->state();
  engine::require_finite_weights(*engine_, step_name());
  if (reporter_) reporter_->sync();
  Json manifest = engine::checkpoint_state(*engine_, {{"progress", steps_.progress()},
                                                      {"length", describe_length(options_)},
                                                      {"batch", steps_.batch()},
                                                      {"settings", saved_settings_}});
  if (evaluation_) manifest["evaluation"] = evaluation_->state();
  start_.record_in(manifest);
  // While steps are being skipped, the older checkpoints may be the only ones that can still train.
  using enum OutputFolder::Older;
  const OutputFolder::Older older =
      automatic ? Automatic : (state.scaler.state().hopeless_skips == 0 ? Prune : Keep);
  const auto add_files = [this](const fs::path& unfinished) {
    objective_->save(unfinished);
    if (eval_objective_) eval_objective_->save(unfinished);
  };
  const fs::path folder =
      output_.save_checkpoint(model_, engine_->model(), state.steps, manifest, older, add_files);
  saved_step_ = state.steps;
  last_save_ = std::chrono::steady_clock::now();
  log_info("Saved ", folder, " in ", in_seconds(watch.lap()));
}

}  // namespace shoal::trainer
