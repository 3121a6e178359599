#include <unistd.h>

#include <cmath>
#include <iostream>

#include "shoal/core/log.h"
#include "shoal/core/progress.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/engine_flags.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/inference/scorer.h"
#include "shoal/training/trainer/rows.h"

namespace shoal::cli {
namespace {

struct EvalCommand {
  EngineFlags engine;
  std::optional<std::string> adapter;
  std::vector<fs::path> data;
  std::optional<double> eval_split;
  trainer::RowOptions rows{.adds_to_cache = false};
  bool per_row = false;
  bool json = false;
};

// Only rank 0 reads the rows. It sends the other ranks each batch.
data::Dataset read_rows(const EvalCommand& command, const models::Model& model) {
  const auto alone = comm::single_rank();
  const trainer::RowReader reader(command.rows, model.folder(), model.config(), model.adapter_folder(),
                                  *alone);
  // --eval-split holds rows out of the training split.
  const auto use = command.eval_split ? data_files::Use::Training : data_files::Use::Evaluation;
  data::Dataset rows = reader.read(data_files::resolve(command.data, use).paths, command.eval_split);
  if (command.eval_split) rows = rows.held_out();
  log_info("Evaluation data: ", rows.summary());
  rows.require_whole_replies();
  return rows;
}

// Prints one line, in which `fields` come first. JSON has no infinity or NaN, so it gets null for them.
void print_loss(Json fields, const inference::Loss& loss, bool as_json) {
  const double mean = loss.sum / static_cast<double>(loss.tokens);
  fields.update({{"loss", mean}, {"perplexity", std::exp(mean)}, {"supervised_tokens", loss.tokens}});
  if (as_json) {
    std::cout << fields.dump() << '\n';
    return;
  }
  std::vector<std::string> words;
  for (const auto& [name, value] : fields.items()) {
    const std::string text = value.is_number_float() ? concat(value.get<double>()) : value.dump();
    words.push_back(concat(name, ' ', value.is_number_float() && loss.tokens == 0 ? "-" : text));
  }
  std::cout << join(words, "  ") << '\n';
}

// Returns nothing after a stop signal, since the loss of some rows would pass for that of all.
std::optional<inference::Loss> score_rows(const EvalCommand& command, inference::Scorer& scorer,
                                          int64_t count) {
  const bool rows_fill_terminal = command.per_row && ::isatty(STDOUT_FILENO) != 0;
  Progress progress("evaluating", 0, count, "", "rows");
  inference::Loss total;
  for (int64_t rows_done = 0; !scorer.is_done();) {
    if (launch::stop_requested()) return std::nullopt;
    for (const inference::Loss& loss : scorer.step()) {
      total.sum += loss.sum;
      total.tokens += loss.tokens;
      ++rows_done;
      if (command.per_row) print_loss({{"row", rows_done}}, loss, command.json);
    }
    std::cout.flush();
    if (!rows_fill_terminal) progress.update(rows_done);
  }
  return total;
}

// Runs on rank 0.
void evaluate(const EvalCommand& command, inference::ModelRunner& runner, const inference::Resources& rank) {
  const data::Dataset rows = read_rows(command, runner.model());
  inference::Scorer scorer(runner, inference::choose_limits(runner.info(), command.engine.limits, rank),
                           rows);
  launch::catch_stop_signals();
  if (const auto total = score_rows(command, scorer, rows.size()))
    print_loss(Json::object(), *total, command.json);
}

void run(EvalCommand& command, const std::vector<std::string>& arguments) {
  if (command.adapter) {
    require(!fs::exists(fs::path(*command.adapter) / "config.json") || nn::is_adapter(*command.adapter),
            "--adapter ", *command.adapter, " is a whole model; give it as --model");
    command.engine.model.base = std::exchange(command.engine.model.name, *command.adapter);
  }
  lead_or_follow(command.engine, arguments,
                 [&](inference::ModelRunner& runner, const inference::Resources& rank) {
                   evaluate(command, runner, rank);
                 });
  exit_if_stopped();
}

}  // namespace

void add_eval(CLI::App& app, const std::vector<std::string>& arguments) {
  const auto command = std::make_shared<EvalCommand>();
  CLI::App& flags = *app.add_subcommand("eval", "Print a model's loss and perplexity on some data");
  add_model_flag(flags, command->engine.model.name);
  add_base_flag(flags, command->engine.model.base);
  flags.add_option("--adapter", command->adapter, "An adapter to apply to --model")
      ->type_name("ADAPTER")
      ->excludes("--base");
  flags.add_flag("--json", command->json, "Print one JSON object");
  flags.add_flag("--per-row", command->per_row, "First print a line for each row");
  flags.option_defaults()->group("Data");
  add_data_flags(flags, command->data, command->rows);
  flags.add_option("--eval-split", command->eval_split, "Only the rows that train's --eval-split holds out")
      ->type_name("N|SHARE");
  flags.option_defaults()->group("Engine");
  add_engine_flags(flags, command->engine);
  for (const char* name : {"--generation-config", "--speculate", "--draft-tokens"}) {
    flags.remove_option(flags.get_option(name));  // Nothing is generated.
  }
  flags.callback([command, arguments] { run(*command, arguments); });
}

}  // namespace shoal::cli
