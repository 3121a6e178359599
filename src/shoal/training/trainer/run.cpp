#include "shoal/training/trainer/run.h"

#include <array>
#include <iomanip>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"
#include "shoal/core/stopwatch.h"
#include "shoal/core/strings.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/models/provenance.h"
#include "shoal/training/engine/checkpoints.h"
#include "shoal/training/memory/costs.h"
#include "shoal/training/trainer/checks.h"
#include "shoal/training/trainer/grpo_setup.h"
#include "shoal/training/trainer/saved_settings.h"
#include "shoal/training/trainer/summary.h"

namespace shoal::trainer {
namespace {

// Without --save-every, this much work is the most that a crash or a kill can cost.
constexpr std::chrono::minutes kTimeBetweenAutomaticSaves{30};

TrainOptions with_newest_weights(TrainOptions options, comm::Communicator& world) {
  options.model.name = models::newest_weights(options.model.name, world);
  if (options.model.adapter) options.model.adapter = models::newest_weights(*options.model.adapter, world);
  return options;
}

config::Resolved resolve(const config::TrainFlags& flags, int ranks) {
  config::Resolved resolved = config::resolve_settings(flags, ranks);
  log_line(resolved.description);
  accelerator::require_support(resolved.settings.dtype);
  return resolved;
}

void log_plan(const tensor_parallel::Plan& plan, bool in_full) {
  if (in_full) return log_line(plan.describe());
  if (!plan.source().empty()) {
    log_info("Tensor-parallel plan: from ", plan.source(), "; --print-plan shows it");
  }
}

std::string describe(const models::Model& model) {
  const auto [all, trainable] = count_parameters(model);
  const std::optional<Quantization> kind = model.parameters().base_quantization();
  return concat("Model: ", model.config().model_type, ", ", all, " parameters, ", trainable,
                " of them trainable",
                kind ? concat("; the frozen base is held in ", name_of(*kind),
                              ", which ZeRO neither shards nor offloads")
                     : "");
}

std::string in_seconds(double seconds) { return concat(std::fixed, std::setprecision(2), seconds, " s"); }

}  // namespace

Run::Run(TrainOptions options, const std::shared_ptr<comm::Communicator>& world)
    : options_(with_newest_weights(std::move(options), *world)),
      world_(world),
      config_(resolve(options_.flags, world->size())),
      settings_(config_.settings),
      groups_(settings_, world),
      output_(options_, *world),
      metadata_(with_shared_base(options_, settings_.dtype), options_.quantization, settings_.dtype),
      reader_(options_.rows, metadata_.folder, metadata_.config, options_.model.adapter, *world),
      data_(read_training_rows()),
      evaluation_(read_evaluation_rows()),
      steps_(options_, settings_, data_, world->size()),
      reward_(start_rewards(options_.objective.rewards, data_, evaluation_ ? &evaluation_->rows() : nullptr,
                            *world, [this] { return stop_signal_() != 0; })),
      model_(open_model()),
      start_(model_options(), model_, options_.rows.objective),
      saved_settings_(describe_settings(options_, settings_, model_, data_)) {
  log_line(describe(model_));
  log_plan(model_.plan(), options_.print_plan);
  checkpoint::verify_if_checkpoint(model_.folder(), *world);
  if (options_.model.adapter) checkpoint::verify_if_checkpoint(*options_.model.adapter, *world);
  Stopwatch watch;
  if (options_.resume) {
    resumed_ = output_.newest_checkpoint();
    model_.overlay(resumed_->folder);
    start_.resume(resumed_->state);
    resume_data(resumed_->state);
    resume_evaluation(resumed_->state);
  }
  if (!resumed_ || has_unchecked_rows(resumed_->state.at("settings"), saved_settings_)) {
    data_.require_whole_replies();
    if (options_.steps != 0) check_end_tokens(model_, data_, *world);
  }
  check_objective(options_, data_, steps_.rows());
  output_.claim(model_, data_);
  start_engine();
  make_objectives();
  if (!resumed_) return;
  resume_engine();
  objective_->resume(resumed_->folder);
  if (eval_objective_) eval_objective_->resume(resumed_->folder);
  log_info("Resumed from ", resumed_->folder, " in ", in_seconds(watch.lap()));
}

data::Dataset Run::read_training_rows() {
  // A mistake in --eval-data is reported before the training data is tokenized.
  options_.data_files = reader_.find(options_.data, data_files::Use::Training, options_.output);
  options_.eval_files = reader_.find(options_.eval_data, data_files::Use::Evaluation, options_.output);
  data::Dataset rows = reader_.read(options_.data_files.paths, options_.eval_split);
  log_info("Data: ", rows.summary());
  if (!options_.resume) rows.require_whole_replies();
  return rows;
}

std::optional<Evaluation> Run::read_evaluation_rows() const {
  if (!options_.eval_split && options_.eval_data.empty()) return std::nullopt;
  data::Dataset rows = options_.eval_split ? data_.held_out() : reader_.read(options_.eval_files.paths);
  log_info("Evaluation data: ", rows.summary());
  if (!options_.resume) rows.require_whole_replies();
  return Evaluation(std::move(rows), options_);
}

// Checks the memory first, so that a run which cannot fit downloads no weights.
models::Model Run::open_model() {
  if (settings_.batch_tokens) {
    settings_.micro_batch_tokens = choose_micro_batch_tokens(options_, settings_, metadata_, data_, *world_);
    log_info("Micro-batches: up to ", *settings_.micro_batch_tokens, " tokens");
  }
  if (options_.check_memory) check_memory(options_, settings_, metadata_, data_, *world_);
  return models::Model(model_options());
}

models::ModelOptions Run::model_options() const {
  models::ModelOptions options = options_.model;
  options.parallelism = {groups_.along(layout::Axis::Tensor), settings_.partition};
  options.tuning.packed_base = metadata_.tuning.packed_base;
  options.trainers = world_;
  return options;
}

void Run::resume_data(const Json& state) {
  compare_settings(state.at("settings"), saved_settings_, options_, data_);
  steps_.resume(state);
  resume_length(state.value("length", Json::object()), state.at("progress").at("step"), steps_.position(),
                options_);
}

void Run::resume_evaluation(const Json& state) {
  const Json saved = state.value("evaluation", Json::object());
  refuse_forgotten_keep_best(saved, options_);
  if (evaluation_) evaluation_->resume(saved, output_.resume_best());
}

void Run::start_engine() {
  const optim::Optimizer optimizer(settings_.optimizer);
  engine_.emplace(model_.parameters().units(), settings_, optimizer, groups_, steps_.per_epoch());
  engine_->set_costs(memory::cost_model(model_.config()));
  const std::string muon_use = optimizer.describe_muon_use(model_.parameters().specs());
  if (!muon_use.empty()) log_info(muon_use);
  load_weights(model_);
}

void Run::load_weights(const models::Model& source) {
  engine_->model().load(
      [&](const layout::TensorSpec& spec, layout::Range range) { return source.read(spec, range); });
}

void Run::load_starting_weights(models::ModelOptions start) {
  engine_->apply_pending_updates();  // Otherwise ZenFlow would add them to the starting weights.
  if (!resumed_) return load_weights(model_);
  // After resuming, model_ reads the checkpoint. This one only reads files, and needs no packed base.
  start.tuning.packed_base.reset();
  load_weights(models::Model(start));
}

void Run::resume_engine() {
  const checkpoint::CheckpointManager::Found& found = *resumed_;
  const Json& progress = found.state.at("progress");
  engine_->state().resume(engine::Progress::from_json(progress));
  if (found.state["settings"].at("dtype") == saved_settings_["dtype"]) {
    engine_->state().scaler.restore(optim::LossScaler::State::from_json(progress));
  }
  engine::restore_optimizer(*engine_, found.folder, found.state, saved_settings_["optimizer"]);
}

void Run::make_objectives() {
  const auto make = [this](const data::Dataset& rows, bool is_evaluation) {
    return make_objective({options_, model_, *engine_, rows, is_evaluation, start_,
                           [this] { obey_stop_signal(); }, [this] { return stop_signal_() != 0; }, settings_,
                           reward_});
  };
  objective_ = make(data_, /*is_evaluation=*/false);
  if (evaluation_) eval_objective_ = make(evaluation_->rows(), /*is_evaluation=*/true);
}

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

// Lets the objectives take what they need from the weights that the run started from. A resumed run must load
// those, and then its checkpoint again.
void Run::run_starting_model() {
  const auto steps = [this] { return steps_.upcoming(total_steps_ - engine_->state().steps); };
  const auto eval_batches = [this] { return engine_->evaluation_batches(evaluation_->rows().size()); };
  const bool for_steps = objective_->needs_starting_model(steps);
  const bool for_evaluation = eval_objective_ && eval_objective_->needs_starting_model(eval_batches);
  if (!for_steps && !for_evaluation) return;
  if (resumed_) load_starting_weights(start_.options());
  if (for_steps) objective_->run_starting_model(steps());
  if (for_evaluation) eval_objective_->run_starting_model(eval_batches());
  if (!resumed_) return;
  load_weights(model_);
  resume_engine();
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
