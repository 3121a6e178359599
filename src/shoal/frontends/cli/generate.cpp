#include <algorithm>

#include "shoal/core/log.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/generation.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal::cli {
namespace {

void add_prompt_flags(CLI::App& group, GenerateCommand& command) {
  // This uses a callback, because CLI11 would treat an empty prompt as absent.
  const auto set_prompt = [&command](const std::string& text) { command.prompt = text; };
  CLI::Option* prompt =
      group.add_option_function<std::string>("--prompt", set_prompt, "The text to continue");
  add_path(group, "--prompts", command.prompts, "JSON Lines of prompt, messages or input_ids")
      ->excludes(prompt);
  CLI::Option* chat =
      group.add_flag("--chat", command.chat, "Take each prompt as a user's turn; without one, converse");
  group.add_option("--system", command.system, "The system message")->needs(chat);
  add_chat_template_flag(group, command.chat_template);
}

void add_length_flags(CLI::App& group, inference::GenerationOptions& options) {
  group.add_option("--max-new-tokens", options.max_new_tokens, "By default, until the context is full")
      ->check(at_least(1));
  group.add_option("--min-new-tokens", options.min_new_tokens, "No end token comes among this many")
      ->check(at_least(0));
  const auto add_stop = [&options](const std::string& stop) {
    if (!options.stop_strings) options.stop_strings.emplace();
    options.stop_strings->push_back(stop);
  };
  // Values are taken one at a time, because in a list CLI11 gives "[END]" and "{}" special meanings.
  group.add_option_function<std::string>("--stop", add_stop, "End before this text; repeatable")
      ->trigger_on_parse();
  const auto set_ends = [&options](const std::vector<int64_t>& ids) { options.eos_token_id = ids; };
  CLI::Option* ends = group
                          .add_option_function<std::vector<int64_t>>("--eos-token-id", set_ends,
                                                                     "End tokens, instead of the model's")
                          ->delimiter(',')
                          ->check(at_least(0));
  group.add_flag_callback(
           "--ignore-eos", [&options] { options.ignore_eos = true; }, "Go on past end tokens")
      ->excludes(ends);
}

void add_sampling_flags(CLI::App& group, inference::GenerationOptions& options) {
  CLI::Option* greedy = group.add_flag_callback(
      "--greedy", [&options] { options.do_sample = false; }, "Take the likeliest token");
  group
      .add_flag_callback(
          "--do-sample", [&options] { options.do_sample = true; }, "Sample; each of the next four implies it")
      ->excludes(greedy);
  group.add_option("--temperature", options.temperature, "Divides the logits; 0 is greedy");
  group.add_option("--top-k", options.top_k, "Keep this many tokens; 0 keeps all");
  group.add_option("--top-p", options.top_p, "Keep the fewest tokens that have this probability");
  group.add_option("--min-p", options.min_p, "Drop tokens below this share of the best one's probability");
  group.add_option("--repetition-penalty", options.repetition_penalty, "Above 1, discourages earlier tokens");
  group.add_option("--frequency-penalty", options.frequency_penalty, "Subtracted for each use in the reply");
  group.add_option("--presence-penalty", options.presence_penalty, "Subtracted once for any such use");
  group.add_option("--seed", options.seed, "Makes sampling repeatable");
}

std::string flag_for(std::string option) {
  std::ranges::replace(option, '_', '-');
  return option == "stop-strings" ? "--stop" : "--" + option;
}

void check(const GenerateCommand& command) {
  require(command.prompt || command.prompts || command.chat,
          "give --prompt TEXT or --prompts FILE, or --chat for a conversation");
  require(command.json || (!command.options.prompt_logprobs && !command.options.top_logprobs),
          "log-probabilities are printed only with --json; add it");
  inference::check_options(command.options, flag_for);
}

void run(const GenerateCommand& command, const std::vector<std::string>& arguments) {
  check(command);
  lead_or_follow(command.engine, arguments,
                 [&](inference::ModelRunner& runner, const inference::Resources& rank) {
                   if (command.options.do_sample == false && command.options.has_filters()) {
                     log_warning("--temperature, --top-k, --top-p and --min-p have no effect with --greedy");
                   }
                   run_generation(command, runner, rank);
                 });
  if (launch::stop_requested()) throw CLI::RuntimeError(launch::exit_code_for(launch::stop_signal()));
}

}  // namespace

void add_generate(CLI::App& app, const std::vector<std::string>& arguments) {
  const auto command = std::make_shared<GenerateCommand>();
  CLI::App& flags = *app.add_subcommand("generate", "Continue prompts, or hold a conversation");
  add_model_flag(flags, command->engine.model.name);
  add_base_flag(flags, command->engine.model.base);
  flags.add_flag("--json", command->json, "Print one object a prompt, with ids and log-probabilities");
  flags.add_option("--top-logprobs", command->options.top_logprobs, "Add this many of the likeliest tokens");
  flags.add_flag_callback(
      "--prompt-logprobs", [command] { command->options.prompt_logprobs = true; },
      "Add the prompt's log-probabilities");
  add_path(flags, "--stats", command->stats, "Write timings and memory use to this file, as JSON");
  flags.option_defaults()->group("Prompts");
  add_prompt_flags(flags, *command);
  flags.option_defaults()->group("Length");
  add_length_flags(flags, command->options);
  flags.option_defaults()->group("Sampling (by default, as generation_config.json says)");
  add_sampling_flags(flags, command->options);
  flags.option_defaults()->group("Engine");
  add_engine_flags(flags, command->engine);
  flags.callback([command, arguments] { run(*command, arguments); });
}

}  // namespace shoal::cli
