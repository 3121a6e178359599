// How a Run checks its input, and loads the model or a checkpoint.

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/log.h"
#include "shoal/core/stopwatch.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/models/provenance.h"
#include "shoal/training/engine/checkpoints.h"
#include "shoal/training/memory/costs.h"
#include "shoal/training/trainer/checks.h"
#include "shoal/training/trainer/grpo_setup.h"
#include "shoal/training/trainer/run.h"
#include "shoal/training/trainer/saved_settings.h"
#include "shoal/training/trainer/summary.h"

namespace shoal::trainer {
namespace {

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

}  // namespace shoal::trainer
