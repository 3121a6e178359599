#include "shoal/training/trainer/summary.h"

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/strings.h"
#include "shoal/training/trainer/objective.h"

namespace shoal::trainer {
namespace {

// The rank count with which the flags give the run's batch. It is the first start's if the run was resumed on
// another.
int64_t ranks_of_batch(const RunParts& run) {
  const config::TrainSettings& settings = run.config.settings;
  const std::optional<int64_t> rows = run.steps.rows();
  return rows ? *rows / (settings.micro_batch * settings.grad_accum) * settings.tensor_parallel : run.ranks;
}

// Adds what the run took from its checkpoint or its launcher instead of from a flag.
report::Command full_command(const RunParts& run) {
  const TrainOptions& options = run.options;
  report::Command command = options.command;
  if (options.resume && !options.is_given("--steps") && !options.is_given("--epochs")) {
    command.flags.push_back(
        {options.steps ? "--steps" : "--epochs", concat(options.steps.value_or(options.epochs))});
  }
  std::erase_if(command.flags, [](const report::Flag& flag) { return flag.name == "--ranks"; });
  if (const int64_t ranks = ranks_of_batch(run); ranks > 1)
    command.flags.push_back({"--ranks", concat(ranks)});
  return command;
}

std::vector<config::SettingRow> all_settings(const RunParts& run) {
  const TrainOptions& options = run.options;
  std::vector<config::SettingRow> rows = run.config.table;
  if (ranks_of_batch(run) != run.ranks) {
    for (config::SettingRow& row : rows) {
      if (row[0] == "global_batch") row = {row[0], concat(*run.steps.rows()), "the checkpoint"};
    }
  }
  const auto add = [&](const char* name, const auto& value, const char* flag = "") {
    rows.push_back({name, concat(value), options.is_given(flag) ? flag : ""});
  };
  for (const auto& [name, value] : objective_settings(options)) {
    std::string flag = name == "reward_programs" ? "--reward" : "--" + name;
    std::ranges::replace(flag, '_', '-');
    add(name.c_str(), value, flag.c_str());
  }
  if (!options.steps) add("epochs", options.epochs, "--epochs");
  add("seq_len", row_length_limit(options.rows, run.model.config()), "--seq-len");
  if (options.rows.objective == data::ObjectiveKind::Sft)
    add("train_on", name_of(options.rows.train_on), "--train-on");
  add("seed", options.model.seed, "--seed");
  if (const std::optional<nn::Lora>& lora = run.model.parameters().lora()) {
    add("lora_rank", lora->rank, "--lora-rank");
    add("lora_alpha", lora->alpha, "--lora-alpha");
    add("lora_dropout", lora->dropout, "--lora-dropout");
    if (!lora->targets.empty()) add("lora_targets", join(lora->targets), "--lora-targets");
    if (!lora->target_parameters.empty())
      add("lora_target_parameters", join(lora->target_parameters), "--lora-target-parameters");
    if (!lora->modules_to_save.empty())
      add("lora_train_full", join(lora->modules_to_save), "--lora-train-full");
    if (lora->uses_dora) add("lora_dora", "true", "--lora-dora");
    if (lora->rank_stabilized) add("lora_rslora", "true", "--lora-rslora");
  }
  if (const auto kind = run.model.parameters().base_quantization())
    add("quantize", name_of(*kind), "--quantize");
  if (options.model.adapter) add("starting_adapter", hub::public_name(*options.model.adapter), "--adapter");
  if (!options.model.tuning.freeze.empty()) add("freeze", join(options.model.tuning.freeze), "--freeze");
  const ParameterCounts counts = count_parameters(run.model);
  add("parameters", counts.all);
  add("trainable_parameters", counts.trainable);
  add("ranks", run.ranks, "--ranks");
  add("device", accelerator::describe_device());
  return rows;
}

report::DataSummary summarize_data(const char* role, const std::vector<fs::path>& names,
                                   const data_files::DataFiles& files, const data::Dataset& rows) {
  report::DataSummary summary{role, {names.begin(), names.end()}, files.hub_names, {}, rows.counts()};
  for (const fs::path& name : names) {
    std::error_code not_local;
    if (name == "-" || name == "/dev/stdin" || fs::is_other(name, not_local)) summary.pipes.insert(name);
  }
  return summary;
}

}  // namespace

ParameterCounts count_parameters(const models::Model& model) {
  ParameterCounts counts;
  for (const layout::TensorSpec& spec : model.parameters().specs()) {
    if (model.parameters().is_buffer(spec.name)) continue;
    counts.all += spec.whole_elements();
    if (spec.trainable) counts.trainable += spec.whole_elements();
  }
  return counts;
}

report::RunSummary summarize(const RunParts& run) {
  const TrainOptions& options = run.options;
  report::RunSummary summary{
      .folder = options.output,
      .objective = options.rows.objective,
      .first_step = run.first_step,
      .total_steps = run.total_steps,
      .row_length_limit = row_length_limit(options.rows, run.model.config()),
      .settings = all_settings(run),
      .repeat_script = report::repeat_script(full_command(run), run.config.applied_keys)};
  if (run.model.base_files() != nullptr) summary.base.emplace(run.model.folder());
  if (const auto& lora = run.model.parameters().lora()) summary.lora_rank = lora->rank;
  summary.data.push_back(summarize_data("Training", options.data, options.data_files, run.rows));
  if (run.evaluation) {
    summary.lost_initial_loss = run.first_step > 0 && !run.evaluation->initial();
    summary.data.push_back(
        summarize_data("Evaluation", options.eval_data, options.eval_files, run.evaluation->rows()));
  }
  return summary;
}

}  // namespace shoal::trainer
