#include <array>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <numeric>

#include "shoal/backend/accelerator/detection.h"
#include "shoal/core/log.h"
#include "shoal/core/resources.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/training_flags.h"
#include "shoal/frontends/launch/routes.h"
#include "shoal/training/memory/fit.h"
#include "shoal/training/trainer/grpo_setup.h"
#include "shoal/training/trainer/objective.h"

namespace shoal::cli {
namespace {

constexpr const char* kOwnGroup = "The machine and its budget";

// The rest of a GPU's memory goes to the driver's context and to fragmentation.
constexpr double kUsableShareOfGpu = 0.95;

struct PlanCommand {
  trainer::TrainOptions options;
  LoraFlags lora;
  std::optional<int> ranks;
  int hosts = 1;
  std::optional<std::string> device;
  std::optional<double> host_memory, device_memory, disk_space;
  fs::path nvme_path = ".";
  bool json = false;

  bool has_budget() const { return host_memory || device_memory || disk_space; }
};

bool plans_for_gpu(const PlanCommand& command) {
  const bool gpu = command.device ? *command.device == "gpu"
                                  : command.device_memory || accelerator::choose_kind().kind != "cpu";
  require(gpu || !command.device_memory,
          "--device-memory is for a GPU, but --device is cpu; use --host-memory");
  require(!gpu || command.device_memory || !command.has_budget(),
          "a budget for a GPU needs --device-memory; add it, or plan with --device cpu");
  return gpu;
}

// The job, but for its rows.
memory::Job describe_job(const PlanCommand& command) {
  const trainer::TrainOptions& options = command.options;
  const int ranks = command.ranks.value_or(options.flags.tensor_parallel.value_or(1));
  require(ranks % command.hosts == 0, "--hosts is ", command.hosts, ", which does not divide ", ranks,
          " ranks; --ranks counts those of all hosts");
  const config::Resolved resolved = config::resolve_settings(options.flags, ranks);
  if (!command.has_budget()) log_line(resolved.description);
  const int local_ranks = ranks / command.hosts;
  return {resolved.settings,
          options.activation_checkpointing,
          {},
          ranks,
          local_ranks,
          threads_for_rank({.world_size = ranks, .local_size = local_ranks})};
}

// Makes every row as long as it may be.
void set_rows(const trainer::TrainOptions& options, const nn::ModelConfig& config,
              const memory::Inventory& model, memory::Job& job) {
  const int64_t limit = trainer::row_length_limit(options.rows, config);
  // Each of a pair's two replies may fill --seq-len, but a run refuses rows that are longer than a step.
  const int64_t longest = limit * (options.rows.objective == data::ObjectiveKind::Dpo ? 2 : 1);
  job.rows.longest = std::min<double>(longest, job.settings.batch_tokens.value_or(longest));
  if (options.rows.objective == data::ObjectiveKind::Grpo) {
    const trainer::ObjectiveOptions& grpo = options.objective;
    const double prompt = limit - grpo.max_new_tokens;
    require(prompt > 0, "--max-new-tokens is ", grpo.max_new_tokens,
            ", which leaves no room for a prompt in ", limit, " tokens; lower it, or raise --seq-len");
    memory::set_sampling(model, {grpo.generations, grpo.max_new_tokens, grpo.beta > 0, {prompt, prompt}},
                         job);
  }
  job.rows.typical = job.rows.longest;
}

memory::Choice choose(const PlanCommand& command, const memory::Inventory& model, const memory::Job& job) {
  memory::Capacity capacity = memory::disk_capacity(job.settings.offload, command.nvme_path);
  if (command.disk_space) capacity = {.disk = *command.disk_space, .swap_folder = capacity.swap_folder};
  if (command.host_memory) capacity.host = *command.host_memory;
  if (command.device_memory) capacity.device = kUsableShareOfGpu * *command.device_memory;
  std::optional<memory::Choice> choice = memory::fastest_that_fits(model, job, capacity);
  if (!choice) reject("this job is beyond the budget. ", memory::explain_no_fit(model, job, capacity));
  return *std::move(choice);
}

// The flags that `shoal train` needs with the chosen config: the user's, minus those that the config
// replaces.
std::vector<std::string> flags_for_train(const CLI::App& command, const memory::Job& chosen) {
  constexpr std::array kReplaced = {"--config",     "--zero-stage",         "--micro-batch",
                                    "--grad-accum", "--micro-batch-tokens", "--activation-checkpointing"};
  std::vector<std::string> words;
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_name();
    if (option->get_group() == kOwnGroup || std::ranges::count(kReplaced, name) > 0) continue;
    if (name == "--ranks" && chosen.ranks > chosen.ranks_per_host) continue;  // A launcher starts them.
    for (const std::string& value : option->results()) {
      words.push_back(name);
      if (option->get_items_expected_min() > 0) words.push_back(value);
    }
  }
  if (const auto& tokens = chosen.settings.micro_batch_tokens) {
    words.insert(words.end(), {"--micro-batch-tokens", concat(*tokens)});
  }
  if (chosen.activation_checkpointing) words.emplace_back("--activation-checkpointing");
  return words;
}

Json to_json(const memory::Bytes& bytes) {
  return {{"host_bytes", memory::whole_bytes(bytes.host)},
          {"device_bytes", memory::whole_bytes(bytes.device)},
          {"disk_bytes", memory::whole_bytes(bytes.disk)}};
}

void print_table(const memory::Footprint& footprint, const memory::Job& job) {
  const auto print_row = [](std::string_view label, const auto&... cells) {
    std::cout << std::left << std::setw(18) << label << std::right;
    ((std::cout << std::setw(12) << cells), ...) << '\n';
  };
  const auto print_bytes = [&](std::string_view label, const memory::Bytes& bytes) {
    const auto cell = [](double size) { return size == 0 ? "-" : format_bytes(memory::whole_bytes(size)); };
    print_row(label, cell(bytes.host), cell(bytes.device), cell(bytes.disk));
  };
  print_row("", "host", "device", "disk");
  for (const auto& [name, bytes] : footprint.by_name()) {
    if (name != "sampler" || job.sampling) print_bytes(name, bytes);
  }
  const memory::Bytes total = footprint.total();
  print_bytes("largest rank", total);
  const double ranks = job.ranks_per_host;
  if (ranks > 1) {
    print_bytes(concat("host of ", ranks), {total.host * ranks, total.device * ranks, total.disk * ranks});
  }
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void run(PlanCommand& command, const CLI::App& flags) {
  trainer::TrainOptions& options = command.options;
  options.command = typed_command(flags, "shoal");
  trainer::apply_objective(options);
  options.model.tuning.lora = command.lora.resolve();
  const bool on_gpu = plans_for_gpu(command);
  memory::Job job = describe_job(command);
  const models::ModelMetadata metadata(trainer::with_shared_base(options, job.settings.dtype),
                                       options.quantization, job.settings.dtype);
  const memory::Inventory model(metadata, job.settings, options.rows.objective, on_gpu, /*quiet=*/false);
  set_rows(options, metadata.config, model, job);
  const memory::Choice choice = command.has_budget() ? choose(command, model, job)
                                                     : memory::Choice{job, memory::predict(model, job, {})};
  const int64_t trainable = std::reduce(model.trainable_parameters.begin(), model.trainable_parameters.end());

  Json answer = to_json(choice.footprint.total());
  answer["parameters"] = model.parameters;
  answer["trainable_parameters"] = trainable;
  const int64_t micro_batch_tokens = std::llround(memory::tokens_of(model, choice.job));
  answer["micro_batch_tokens"] = micro_batch_tokens;
  for (const auto& [name, bytes] : choice.footprint.by_name()) answer["parts"][name] = to_json(bytes);
  if (command.has_budget()) {
    answer["ds_config"] = memory::ds_config_for(choice, options.flags);
    answer["flags"] = flags_for_train(flags, choice.job);
  }
  if (command.json) {
    std::cout << dump(answer, -1) << '\n';
    return;
  }
  std::cout << metadata.config.model_type << " on " << (on_gpu ? "GPUs" : "the CPU") << ": "
            << model.parameters << " parameters, " << trainable << " of them trainable; rows of "
            << job.rows.longest << " tokens"
            << (job.settings.batch_tokens ? concat(", in micro-batches of ", micro_batch_tokens) : "")
            << "\n\n";
  print_table(choice.footprint, job);
  if (!command.has_budget()) return;
  std::cout << "\nThat is the fastest way to fit. Save this as ds_config.json:\n\n"
            << dump(answer["ds_config"], 2) << "\n\nand run:\n\n";
  if (command.hosts > 1) {
    std::cout << "shoal launch --hostfile HOSTS --num_nodes " << command.hosts << " --num_gpus "
              << job.ranks_per_host << ' ';
  }
  std::cout << "shoal train --config ds_config.json "
            << launch::shell_line(flags_for_train(flags, choice.job))
            << (job.sampling && options.objective.rewards.empty() ? " --reward COMMAND" : "")
            << " --data FILE --output FOLDER\n";
}

void add_machine_flags(CLI::App& group, PlanCommand& command) {
  group.add_option("--device", command.device, "cpu or gpu; by default what this machine has")
      ->check(CLI::IsMember({"cpu", "gpu"}));
  group.add_option("--hosts", command.hosts, "The ranks are spread over this many")
      ->check(at_least(1))
      ->capture_default_str();
  add_size(group, "--host-memory", command.host_memory,
           "Find the fastest config that fits in this much a host");
  add_size(group, "--device-memory", command.device_memory, "And in this much a GPU, such as 80GB");
  add_size(group, "--disk-space", command.disk_space, "And swaps this much a host; by default what is free");
  add_path(group, "--nvme-path", command.nvme_path,
           "Where it may swap, if the config does not say; by default here");
  group.add_flag("--json", command.json, "Print one JSON object");
}

}  // namespace

void add_plan(CLI::App& app) {
  const auto command = std::make_shared<PlanCommand>();
  trainer::TrainOptions& options = command->options;
  CLI::App& flags =
      *app.add_subcommand("plan", "Predict a run's memory, or find the fastest config that fits");
  add_model_flag(flags, options.model.name);
  flags.add_option("--ranks", command->ranks, "On all hosts, tensor-parallel ones included")
      ->check(at_least(1));
  flags.add_option("--seq-len", options.rows.seq_len, "The tokens of each row")
      ->check(at_least(2))
      ->capture_default_str();
  flags.option_defaults()->group("Objective");
  add_objective_flag(flags, options.rows);
  add_objective_settings(flags, options.objective);
  flags.option_defaults()->group("GRPO");
  add_grpo_flags(flags, options.objective);
  flags.option_defaults()->group(kOwnGroup);
  add_machine_flags(flags, *command);
  flags.option_defaults()->group("Settings");
  add_settings_flags(flags, options.flags);
  flags.option_defaults()->group("What is trained");
  add_tuning_flags(flags, options, command->lora);
  flags.callback([command, &flags] { run(*command, flags); });
}

}  // namespace shoal::cli
