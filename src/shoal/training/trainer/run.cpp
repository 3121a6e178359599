#include "shoal/training/trainer/run.h"

#include <array>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"
#include "shoal/core/stopwatch.h"
#include "shoal/core/strings.h"
#include "shoal/training/trainer/metrics_file.h"
#include "shoal/training/trainer/summary.h"

namespace shoal::trainer {
namespace {

// Without --save-every, this much work is the most that a crash or a kill can cost.
constexpr std::chrono::minutes kTimeBetweenAutomaticSaves{30};

}  // namespace

void Run::obey_stop_signal() {
  const auto signal =
      comm::all_reduce_number<int64_t>(*world_, stop_signal_(), comm::Reduction::Max, "the stop signal");
  if (signal != 0) throw engine::Interruption(static_cast<int>(signal));
}

int Run::train(std::function<int()> stop_signal) try {
  stop_signal_ = std::move(stop_signal);
  prepare_steps();
  int signal = 0;
  try {
    run_starting_model();
    evaluate_at_start();
    signal = take_steps();
  } catch (const engine::Interruption& interruption) {
    signal = stop(interruption);
  }
  if (signal != 0) end_report(report::Outcome::Status::Stopped);
  return signal;
} catch (const std::exception& error) {
  end_report(report::Outcome::Status::Failed, error.what());
  throw;
}

void Run::prepare_steps() {
  const int64_t taken = engine_->state().steps;
  saved_step_ = taken;
  total_steps_ = steps_.count_total(taken);
  const int64_t saves = steps_.count_saves(taken, total_steps_);
  saves_last_step_ = saves > 0;
  engine_->set_schedule({settings_.schedule, settings_.optimizer, total_steps_});
  output_.require_space(model_, engine_->model(), saves, total_steps_ - taken);
  if (world_->rank() == 0) {
    reporter_.emplace(options_.output, settings_, total_steps_);
    output_.start_metrics(taken);
    reporter_->start(summarize(
        {options_, config_, model_, data_, evaluation_, steps_, world_->size(), taken, total_steps_}));
  }
  announce();
}

void Run::announce() const {
  std::vector<std::string> settings;
  for (const auto& [name, value] : objective_settings(options_)) {
    if (name != "objective") settings.push_back(concat(name, " ", value));
  }
  if (!settings.empty()) log_info("Objective: ", name_of(options_.rows.objective), ", with ", join(settings));
  log_info("Training to step ", total_steps_, " at ", steps_.describe(), " a step; ranks: ", world_->size(),
           ", threads a rank: ", thread_count(), ", device: ", accelerator::describe_device());
  if (options_.keep_best && !options_.eval_every.is_given()) {
    log_info("Evaluating every ", *evaluation_->interval(total_steps_).steps,
             " steps and after each epoch; --eval-every changes that");
  }
  if (const auto& zenflow = settings_.offload.zenflow) {
    log_info("ZenFlow leaves that batch as it is, but updates the unimportant columns from ",
             zenflow->update_interval ? steps_.describe(*zenflow->update_interval) : "several steps' rows",
             " at a time");
  }
}

// Evaluates the starting model, or a resumed one that needs it.
void Run::evaluate_at_start() {
  if (!evaluation_ || !(evaluation_->is_pending() || is_at_end())) return;
  const auto& [step, loss, fields] = evaluate();
  log_info(step == 0 ? "Before training" : concat("After step ", step), ": ", describe_evaluation(fields));
  if (reporter_) reporter_->report_evaluation(step, fields);
  if (reporter_ && step > 0) add_late_evaluation(options_.output, step, fields);
  save_if_best();
}

int Run::take_steps() {
  const engine::TrainState& state = engine_->state();
  PeakMemory memory;
  last_save_ = std::chrono::steady_clock::now();
  int signal = 0;
  while (!is_at_end()) {
    StepReport step = take_step();
    const std::optional<engine::Interruption> interruption = evaluate_if_due(step);
    const StepEnd end = agree_on_end(step, memory.bytes());
    if (reporter_) reporter_->report(state, step);
    save_if_best();
    state.refuse_endless_skips();
    if (interruption && interruption->signal() == 0) return stop(*interruption);

    // After the last step, a signal matters only if it has cut the evaluation short. Even then the result
    // can be written, unless that evaluation chooses it.
    signal = !is_at_end() || (evaluation_ && evaluation_->is_pending()) ? end.signal : 0;
    if (signal != 0 && (!is_at_end() || options_.keep_best)) return stop(engine::Interruption(signal));
    save_checkpoint_if_due(end.is_save_overdue);
  }
  if (signal != 0) {
    const bool is_sft = options_.rows.objective == data::ObjectiveKind::Sft;
    log_info("Stopped during the last evaluation", is_sft ? "; `shoal eval` gives the result's loss" : "");
  }
  save_result();
  return signal;
}

// Saves the steps that no checkpoint has. Returns the interruption's signal, or else fails with its cause.
int Run::stop(const engine::Interruption& interruption) {
  const int64_t steps = engine_->state().steps;
  if (steps > saved_step_) save_checkpoint(/*automatic=*/false);
  if (steps == 0) {
    log_info("Stopped with no step taken");
  } else {
    log_info("Stopped after step ", steps, "; add --resume",
             options_.overwrite ? " in place of --overwrite" : "", " to continue");
  }
  ensure(interruption.signal() != 0, interruption.what());
  return interruption.signal();
}

StepReport Run::take_step() {
  comm::current_step = engine_->state().steps + 1;
  Stopwatch watch;
  const data::BatchOrder::Position start = steps_.position();
  const std::vector<int64_t> rows = steps_.next();
  engine_->zero_optimizer().set_epochs_done(steps_.position().epoch);
  StepReport step;
  try {
    step = {engine_->step(*objective_, rows)};
  } catch (const engine::Interruption&) {
    steps_.rewind(start);
    throw;
  }
  step.metrics = objective_->take_metrics();
  step.seconds = watch.lap();
  if (step.count == 0) log_warning("skipping ", step_name(), ": none of its tokens is supervised");
  engine_->state().warn_if_non_finite(step_name());
  return step;
}

// Whether the step that has just ended completes an interval.
bool Run::is_due(const Interval& every) const {
  return (every.steps && engine_->state().steps % *every.steps == 0) ||
         (every.each_epoch && steps_.at_epoch_end());
}

std::string Run::step_name() const { return concat("step ", engine_->state().steps); }

const Evaluated& Run::evaluate() {
  return evaluation_->run(*engine_, *eval_objective_, [this] { obey_stop_signal(); });
}

// Returns what cut the evaluation short, if anything did. The step must be reported even then.
std::optional<engine::Interruption> Run::evaluate_if_due(StepReport& step) try {
  if (!evaluation_) return std::nullopt;
  if (engine_->state().steps == 1 && evaluation_->initial())
    step.initial_evaluation = evaluation_->initial()->fields;
  if (is_at_end() || is_due(evaluation_->interval(total_steps_))) step.evaluation = evaluate().fields;
  return std::nullopt;
} catch (const engine::Interruption& interruption) {
  return interruption;
}

// One collective settles what only some ranks know. It also gives `step` the highest memory of any rank.
Run::StepEnd Run::agree_on_end(StepReport& step, int64_t own_peak_bytes) {
  const std::optional<accelerator::DeviceMemory> gpu = accelerator::device_memory();
  const bool is_overdue = world_->rank() == 0 && !options_.save_every.is_given() &&
                          std::chrono::steady_clock::now() - last_save_ >= kTimeBetweenAutomaticSaves &&
                          output_.has_space_to_spare();
  std::array<int64_t, 4> largest = {own_peak_bytes, gpu ? gpu->peak : 0, stop_signal_(), is_overdue ? 1 : 0};
  comm::all_reduce_numbers<int64_t>(*world_, largest, comm::Reduction::Max, "end of a step");
  const auto [host_bytes, device_bytes, signal, overdue] = largest;
  step.peak_memory_bytes = host_bytes;
  if (gpu) step.peak_device_bytes = device_bytes;
  return {static_cast<int>(signal), overdue != 0};
}

void Run::end_report(report::Outcome::Status status, const std::string& error) {
  if (!reporter_) return;
  report::Outcome outcome{status, error};
  if (evaluation_ && evaluation_->best()) {
    outcome.kept = {evaluation_->best()->step, evaluation_->lead_figure(*evaluation_->best())};
    outcome.kept_fields = evaluation_->best()->fields;
  }
  reporter_->end(outcome);
}

}  // namespace shoal::trainer
