#include "shoal/accelerator/device.h"
#include "shoal/base/cores.h"
#include "shoal/cli/commands.h"
#include "shoal/cli/flags.h"
#include "shoal/comm/world.h"
#include "shoal/launch/stop.h"
#include "shoal/train/run.h"

namespace shoal::cli {
namespace {

struct TrainCommand {
  train::TrainOptions options;
  std::optional<int> ranks;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  model::Lora lora;
};

void add_length_flags(CLI::App& group, train::TrainOptions& options) {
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
  CLI::Option* eval_data =
      add_paths(group, "--eval-data", options.eval_data, "Report the loss on these rows at the end");
  group.add_option("--eval-every", options.eval_every, "And every this many steps")
      ->check(at_least(1))
      ->needs(eval_data);
}

void add_settings_flags(CLI::App& group, config::TrainFlags& flags) {
  add_path(group, "--config,--deepspeed-config", flags.config,
           "A DeepSpeed config; flags fill what is missing or \"auto\"");
  group.add_flag("--strict-config", flags.strict, "Make the config's warnings errors");
  group.add_option("--zero-stage", flags.zero_stage, "0 to 3");
  group
      .add_option("--tensor-parallel", flags.tensor_parallel, "Split each layer among this many of the ranks")
      ->check(at_least(1));
  group.add_option("--dtype", flags.dtype, "fp32, bf16 or fp16");
  group.add_option("--micro-batch", flags.micro_batch, "Rows a rank in each pass");
  group.add_option("--grad-accum", flags.grad_accum, "Passes in each step");
  group.add_option("--optimizer", flags.optimizer, "AdamW, Muon, Lion, Adagrad, SGD or Lamb");
  group.add_option("--lr", flags.lr, "The learning rate");
  group.add_option("--schedule", flags.schedule, "constant, linear or cosine");
  group.add_option("--warmup-ratio", flags.warmup_ratio, "The share of the steps that warm up");
  group.add_option("--weight-decay", flags.weight_decay, "Spares norms and biases");
  group.add_option("--max-grad-norm", flags.max_grad_norm, "The clipping limit; 0 turns it off");
}

void add_tuning_flags(CLI::App& group, TrainCommand& command) {
  model::ModelOptions& model = command.options.model;
  group.add_option("--freeze", model.tuning.freeze, "Leave matching parameters unchanged; repeatable")
      ->type_name("GLOB");
  CLI::Option* rank =
      group.add_option("--lora-rank", command.lora_rank, "Train a LoRA adapter")->check(at_least(1));
  group.add_option("--lora-alpha", command.lora_alpha, "It is scaled by alpha / rank; by default 1")
      ->needs(rank);
  group.add_option("--lora-dropout", command.lora.dropout, "On the adapter's input")->needs(rank);
  group
      .add_option("--lora-targets", command.lora.targets,
                  "Modules such as q_proj,v_proj; by default all-linear")
      ->delimiter(',')
      ->needs(rank);
  group
      .add_option("--lora-train-full", command.lora.trained_whole, "Modules to train whole, such as lm_head")
      ->delimiter(',')
      ->needs(rank);
  add_path(group, "--adapter", model.adapter, "Go on training this PEFT adapter, with its own settings")
      ->excludes(rank);
  group.add_flag("--random-init", model.random_weights, "Start from random weights; needs only config.json");
  group.add_flag("--activation-checkpointing", command.options.activation_checkpointing,
                 "Recompute each block in backward, to save memory");
}

void add_saving_flags(CLI::App& group, train::TrainOptions& options) {
  group.add_option("--save-every", options.save_every, "Checkpoint every this many steps, and at the end")
      ->check(at_least(1));
  group.add_option("--keep-last", options.keep_last, "Remove all but this many checkpoints")
      ->check(at_least(1));
  CLI::Option* resume =
      group.add_flag("--resume", options.resume, "Continue from the newest whole checkpoint");
  group.add_flag("--overwrite", options.overwrite, "Replace an earlier run in the output folder")
      ->excludes(resume);
}

std::optional<model::Lora> settle_lora(const TrainCommand& command) {
  if (!command.lora_rank) return std::nullopt;
  model::Lora lora = command.lora;
  lora.rank = *command.lora_rank;
  lora.alpha = command.lora_alpha.value_or(lora.rank);
  if (lora.targets == std::vector<std::string>{"all-linear"}) lora.targets.clear();
  require(lora.alpha > 0 && std::isfinite(lora.alpha), "--lora-alpha is ", lora.alpha,
          ", but it must be above 0");
  require(lora.dropout >= 0 && lora.dropout < 1, "--lora-dropout is ", lora.dropout,
          ", but it must be from 0 to below 1");
  return lora;
}

void run(TrainCommand& command, const std::vector<std::string>& arguments) {
  command.options.model.tuning.lora = settle_lora(command);
  if (!command.ranks && !rank_from_environment()) command.ranks = command.options.flags.tensor_parallel;
  const RankInfo rank = start_or_join_ranks("--ranks", command.ranks, arguments);
  accelerator::configure_process(threads_for_rank(rank));
  train::Run run(command.options, comm::join_world());
  // Only now: until training starts there is nothing to save, so a signal may end the process at once.
  launch::catch_stop_signals();
  run.train(launch::stop_requested);
}

}  // namespace

void add_train(CLI::App& app, const std::vector<std::string>& arguments) {
  const auto command = std::make_shared<TrainCommand>();
  train::TrainOptions& options = command->options;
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
  add_length_flags(flags, options);
  flags.option_defaults()->group("Settings");
  add_settings_flags(flags, options.flags);
  flags.add_flag("--print-plan", options.print_plan, "Show how tensor parallelism cuts each layer");
  flags.option_defaults()->group("What is trained");
  add_tuning_flags(flags, *command);
  flags.option_defaults()->group("Checkpoints");
  add_saving_flags(flags, options);
  flags.callback([command, arguments] { run(*command, arguments); });
}

}  // namespace shoal::cli
