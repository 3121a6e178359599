#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/world.h"
#include "shoal/core/resources.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/training_flags.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/training/trainer/run.h"

namespace shoal::cli {
namespace {

struct TrainCommand {
  trainer::TrainOptions options;
  std::optional<int> ranks;
  LoraFlags lora;
};

void add_interval(CLI::App& group, const std::string& flag, trainer::Interval& interval,
                  const std::string& help) {
  const auto set = [&interval, flag](const std::string& text) {
    interval.each_epoch = to_lower(text) == "epoch";
    if (interval.each_epoch) return;
    const std::string fault = at_least(1)(text);
    require(fault.empty(), flag, ": ", fault, "; give a number of steps, or \"epoch\"");
    interval.steps = std::stoll(text);
  };
  group.add_option_function<std::string>(flag, set, help)->type_name("N|epoch");
}

void add_duration_flags(CLI::App& group, trainer::TrainOptions& options) {
  CLI::Option* steps =
      group.add_option("--steps", options.steps, "Stop at this step, repeating the data as needed")
          ->check(at_least(0));
  group.add_option("--epochs", options.epochs, "Or stop after this many passes")
      ->check(at_least(1))
      ->capture_default_str()
      ->excludes(steps);
  group.add_option("--seed", options.model.seed, "For shuffling, dropout and new weights")
      ->check(at_least(0))
      ->capture_default_str();
  group.add_flag_callback(
      "--no-shuffle", [&options] { options.shuffle = false; }, "Take the rows in file order");
}

void add_evaluation_flags(CLI::App& group, trainer::TrainOptions& options) {
  CLI::Option* eval_data = add_paths(group, "--eval-data", options.eval_data,
                                     "Report the loss on these rows at the start and end");
  group
      .add_option("--eval-split", options.eval_split,
                  "Or on this many rows of --data, or a share such as 0.05")
      ->type_name("N|SHARE")
      ->excludes(eval_data);
  add_interval(group, "--eval-every", options.eval_every, "And every N steps, or after each epoch");
  group.add_flag("--keep-best", options.keep_best,
                 "End with the model that had the lowest of those losses, or in GRPO the highest reward");
}

void add_saving_flags(CLI::App& group, trainer::TrainOptions& options) {
  add_interval(group, "--save-every", options.save_every, "Checkpoint this often, and at the end");
  group.add_option("--keep-last", options.keep_last, "Remove all but this many checkpoints")
      ->check(at_least(1));
  CLI::Option* resume =
      group.add_flag("--resume", options.resume, "Continue from the newest whole checkpoint");
  group.add_flag("--overwrite", options.overwrite, "Replace an earlier run in the output folder")
      ->excludes(resume);
}

void run(TrainCommand& command, const std::vector<std::string>& arguments) {
  const trainer::TrainOptions& options = command.options;
  require(options.eval_split || !options.eval_data.empty() ||
              !(options.keep_best || options.eval_every.is_given()),
          options.keep_best ? "--keep-best" : "--eval-every",
          " needs rows to evaluate; add --eval-data or --eval-split");
  trainer::apply_objective(command.options);
  require(
      options.rows.objective != data::ObjectiveKind::Grpo || !options.objective.rewards.empty(),
      "--objective grpo needs a reward; give --reward, --reward-exact, --reward-number or --reward-regex");
  command.options.model.tuning.lora = command.lora.resolve();
  if (!command.ranks && !rank_from_environment()) command.ranks = options.flags.tensor_parallel;
  const RankInfo rank = start_or_join_ranks("--ranks", command.ranks, arguments);
  accelerator::configure_process(threads_for_rank(rank));
  trainer::Run run(options, comm::join_world());
  // Until training starts there is nothing to save, so before this point a signal ends the process at once.
  launch::catch_stop_signals();
  if (const int signal = run.train(launch::stop_signal))
    throw CLI::RuntimeError(launch::exit_code_for(signal));
}

}  // namespace

void add_train(CLI::App& app, const std::vector<std::string>& arguments) {
  const auto command = std::make_shared<TrainCommand>();
  trainer::TrainOptions& options = command->options;
  CLI::App& flags = *app.add_subcommand("train", "Fine-tune or pretrain a model");
  add_model_flag(flags, options.model.name);
  add_path(flags, "--output", options.output, "The folder for the model, metrics and checkpoints")
      ->required();
  flags
      .add_option("--ranks", command->ranks,
                  "Start this many ranks on this host, tensor-parallel ones included")
      ->check(at_least(1));
  flags.option_defaults()->group("Data");
  add_data_flags(flags, options.data, options.rows);
  add_duration_flags(flags, options);
  flags.option_defaults()->group("Objective");
  add_objective_flag(flags, options.rows);
  add_objective_settings(flags, options.objective);
  flags.option_defaults()->group("GRPO");
  add_grpo_flags(flags, options.objective);
  flags.option_defaults()->group("Evaluation");
  add_evaluation_flags(flags, options);
  flags.option_defaults()->group("Settings");
  add_settings_flags(flags, options.flags);
  flags.add_flag("--print-plan", options.print_plan, "Show how tensor parallelism cuts each layer");
  flags.add_flag_callback(
      "--no-memory-check", [&options] { options.check_memory = false; },
      "Start even if the run is predicted not to fit");
  flags.option_defaults()->group("What is trained");
  add_tuning_flags(flags, options, command->lora);
  flags.option_defaults()->group("Checkpoints");
  add_saving_flags(flags, options);
  flags.callback([command, arguments, &flags] {
    command->options.command = typed_command(flags, arguments.front());
    run(*command, arguments);
  });
}

}  // namespace shoal::cli
