#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <optional>
#include <set>
#include <string>

#include "shoal/core/log.h"
#include "shoal/core/resources.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/engine_flags.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/reply_printer.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/inference/options.h"
#include "shoal/inference/reply_format.h"
#include "shoal/io/data/chat.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/data/prompts.h"
#include "shoal/io/data/rows.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::cli {
namespace {

// The parsed flags of `shoal generate`. Without `prompt` or `prompts`, it holds an interactive conversation.
struct GenerateCommand {
  EngineFlags engine;
  std::optional<std::string> prompt;
  std::optional<fs::path> prompts;
  bool chat = false;
  std::optional<std::string> system;
  std::optional<fs::path> chat_template;
  std::optional<fs::path> json_schema;
  inference::GenerationOptions options;
  bool json = false;
  std::optional<fs::path> stats;
};

// Rows are often copied from HTTP requests, in which these settings have other names.
constexpr std::pair<const char*, const char*> kServersKeys[] = {
    {"max_tokens", R"(write "max_new_tokens")"},
    {"max_completion_tokens", R"(write "max_new_tokens")"},
    {"min_tokens", R"(write "min_new_tokens")"},
    {"stop", R"(write "stop_strings")"},
    {"stop_token_ids", R"(write "eos_token_id")"},
    {"bad_words", R"(write "bad_words_ids")"},
    {"reasoning_effort", R"(put it in "chat_template_kwargs")"},
    {"response_format", R"(write "json_schema")"},
};

bool is_row_setting(std::string_view key) { return inference::is_option(key) || key == "json_schema"; }

// Rows of ids need no tokenizer, so a missing or unsupported one fails only when a prompt has text.
std::optional<text::Tokenizer> usable_tokenizer(const data::Encoder& encoder, const fs::path& folder) {
  if (!fs::exists(folder / "tokenizer.json")) return std::nullopt;
  try {
    return encoder.tokenizer();
  } catch (const InputError& error) {
    log_warning("replies will have no text: ", error.what());
    return std::nullopt;
  }
}

// Returns nothing at the end of input or after a stop signal. It polls, because the signals restart read().
std::optional<std::string> read_line() {
  constexpr int kPollMilliseconds = 100;
  std::string line;
  while (!launch::stop_requested()) {
    pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
    if (::poll(&input, 1, kPollMilliseconds) <= 0) continue;
    char letter = 0;
    const bool has_ended = ::read(STDIN_FILENO, &letter, 1) <= 0;
    if (has_ended && line.empty()) break;
    if (has_ended || letter == '\n') return line;
    if (letter != '\r') line += letter;
  }
  return std::nullopt;
}

Json turn(std::string_view role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

std::string count_and_rate(int64_t count, int64_t timed_count, double seconds) {
  if (timed_count == 0) return concat(count, " tokens");
  return concat(count, " tokens at ", std::fixed, std::setprecision(1), timed_count / seconds, " tokens/s");
}

class Generation {
 public:
  Generation(const GenerateCommand& command, inference::ModelRunner& runner, const inference::Resources& rank)
      : command_(command),
        model_(runner.info()),
        encoder_(model_.text_folder, command.chat_template ? command.chat_template : model_.chat_template),
        tokenizer_(usable_tokenizer(encoder_, model_.text_folder)),
        engine_(runner, command.engine.configure(model_, rank), tokenizer_, command.engine.generation_config),
        printer_(command.json ? ReplyPrinter::Form::Json
                              : (tokenizer_ ? ReplyPrinter::Form::Text : ReplyPrinter::Form::Ids)) {
    if (!command.json_schema) return;
    format_ = grammar::json_schema(read_json_file(*command.json_schema), concat(*command.json_schema));
    engine_.context().grammars.compile(*format_);  // So that its errors are not taken for a row's.
  }

  void answer_prompts() {
    if (command_.prompt) {
      add({{"prompt", *command_.prompt}});
      if (!command_.chat && !command_.options.max_new_tokens) {
        log_info("Continuing the text until an end token or a full context; --max-new-tokens sets a limit, ",
                 "and --chat asks it as a question");
      }
    } else {
      data::for_each_row(*command_.prompts, {.is_setting = is_row_setting},
                         [&](const Json& row) { add(row); });
    }
    start();
    while (!engine_.is_idle() && !must_stop()) step();
  }

  // Each turn resends the conversation, whose earlier turns are found in the prefix cache.
  void hold_conversation() {
    encoder_.chat_template();  // Both throw now if missing, rather than after the first question.
    encoder_.tokenizer();
    start();
    Json messages = Json::array();
    while (!must_stop()) {
      if (::isatty(STDIN_FILENO) != 0) std::cerr << "> " << std::flush;
      const std::optional<std::string> line = read_line();
      if (!line) break;
      if (line->empty()) continue;
      require(text::find_invalid_utf8(*line) == std::string::npos, "standard input is not UTF-8; convert it");
      messages.push_back(turn("user", *line));
      add({{"messages", messages}});
      std::string reply;
      while (!engine_.is_idle() && !must_stop()) reply += step();
      messages.push_back(turn("assistant", reply));
    }
  }

  void report() {
    printer_.end_line();
    const inference::Statistics& seen = engine_.statistics();
    log_info("prompts: ", count_and_rate(seen.prompt_tokens, seen.prompt_tokens, seen.prompt_seconds),
             seen.shared_tokens > 0 ? concat(" and ", seen.shared_tokens, " from the cache") : "",
             "; generated: ", count_and_rate(seen.generated_tokens, seen.decode_tokens, seen.decode_seconds),
             seen.accepted_tokens > 0 ? concat(", ", seen.accepted_tokens, " of them drafted") : "",
             "; pre-emptions: ", seen.preemptions);
    if (!stats_file_) return;
    const Json stats = {
        {"load_seconds", seen.load_seconds},         {"prompt_tokens", seen.prompt_tokens},
        {"prompt_seconds", seen.prompt_seconds},     {"decode_tokens", seen.decode_tokens},
        {"decode_seconds", seen.decode_seconds},     {"passes", seen.passes},
        {"preemptions", seen.preemptions},           {"shared_tokens", seen.shared_tokens},
        {"peak_cache_bytes", seen.peak_cache_bytes}, {"weight_bytes", seen.weight_bytes},
        {"drafted_tokens", seen.drafted_tokens},     {"accepted_tokens", seen.accepted_tokens},
        {"peak_memory_bytes", memory_.bytes()}};
    stats_file_->write(stats.dump() + "\n");
  }

 private:
  bool must_stop() const { return launch::stop_requested() || printer_.is_closed(); }

  void add(Json row) {
    const auto is_given = [&](std::string_view key) { return data::find_field(row, key) != nullptr; };
    if (command_.system && std::ranges::none_of(data::kSystemFields, is_given))
      row["system"] = *command_.system;
    check_keys(row);
    inference::GenerationOptions own = inference::read_options(row, "the row");
    require(command_.json || (own.top_logprobs.value_or(0) == 0 && !own.prompt_logprobs.value_or(false)),
            "log-probabilities are printed only with --json; add it");
    if (own.has_filters() && !own.do_sample) own.do_sample = true;
    inference::Request request{.prompt = data::encode_prompt(row, encoder_, command_.chat),
                               .options = inference::overlay(own, command_.options)};
    if (std::optional<grammar::Format> content = format_for(row)) {
      request.grammar = engine_.context().grammars.compile(
          inference::reply_format(std::move(*content), row, command_.chat, request.prompt, encoder_));
    }
    // A prompt that is repeated under one seed asks for another sample.
    request.sample = repeats_[{request.options.seed, request.prompt}]++;
    printer_.expect(engine_.add(request), request);
  }

  // In a table, a schema may be kept as text.
  std::optional<grammar::Format> format_for(const Json& row) const {
    const Json* schema = data::find_field(row, "json_schema");
    if (schema == nullptr) return format_;
    const std::string name = R"("json_schema")";
    return grammar::json_schema(schema->is_string() ? parse_json(schema->get<std::string>(), name) : *schema,
                                name);
  }

  // Other unknown keys only get a warning, because they may be the user's own, such as an id.
  void check_keys(const Json& row) {
    for (const auto& [key, remedy] : kServersKeys) {
      const Json* value = data::find_field(row, key);
      require(value == nullptr || value->empty(), '"', key,
              "\" is a field of the server's protocol; in a row, ", remedy);
    }
    for (const auto& entry : row.items()) {
      const bool is_read =
          is_row_setting(entry.key()) || std::ranges::count(data::kSystemFields, entry.key()) > 0;
      if (is_read || !seen_keys_.insert(entry.key()).second) continue;
      log_warning("the rows' key \"", entry.key(),
                  "\" has no effect; docs/generation.md lists those that do");
    }
  }

  void start() {
    std::error_code missing;
    require(
        !command_.stats || !command_.prompts || !fs::equivalent(*command_.stats, *command_.prompts, missing),
        "--stats would replace the prompts; name another file");
    if (command_.stats) stats_file_.emplace(*command_.stats, File::Mode::Replace);
    engine_.load();
    memory_.bytes();
    launch::catch_stop_signals();
  }

  // Returns the new text.
  std::string step() {
    std::string text;
    for (const inference::Event& event : engine_.step()) {
      printer_.print(event);
      text += event.output.text;
    }
    return text;
  }

  const GenerateCommand& command_;
  const inference::ModelInfo& model_;
  data::Encoder encoder_;
  std::optional<text::Tokenizer> tokenizer_;
  inference::Engine engine_;
  ReplyPrinter printer_;
  std::optional<grammar::Format> format_;  // That of --json-schema.
  std::map<std::pair<std::optional<int64_t>, std::vector<int32_t>>, int64_t> repeats_;
  std::set<std::string> seen_keys_ = {"prompt",    "messages", "input_ids",
                                      "functions", "tools",    "chat_template_kwargs"};
  std::optional<File> stats_file_;
  PeakMemory memory_;
};

// Runs on rank 0. It prints replies until all are done, standard output closes or a stop signal arrives.
void run_generation(const GenerateCommand& command, inference::ModelRunner& runner,
                    const inference::Resources& rank) {
  Generation generation(command, runner, rank);
  if (command.prompt || command.prompts) {
    generation.answer_prompts();
  } else {
    generation.hold_conversation();
  }
  generation.report();
}

void add_prompt_flags(CLI::App& group, GenerateCommand& command) {
  // This uses a callback, because CLI11 would treat an empty prompt as absent.
  const auto set_prompt = [&command](const std::string& text) { command.prompt = text; };
  CLI::Option* prompt =
      group.add_option_function<std::string>("--prompt", set_prompt, "The text to continue");
  add_path(group, "--prompts", command.prompts, "A data file with prompt, messages or input_ids")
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
  exit_if_stopped();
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
  add_path(flags, "--json-schema", command->json_schema,
           "Make each reply an instance of the schema in this file");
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
