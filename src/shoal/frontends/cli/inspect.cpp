// The commands that show what the model would be fed.
#include <unistd.h>

#include <iostream>

#include "shoal/core/log.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/training_flags.h"
#include "shoal/io/data/dataset.h"
#include "shoal/io/data/prompts.h"
#include "shoal/io/hub/resolve.h"

namespace shoal::cli {
namespace {

struct PreviewCommand {
  std::string model;
  std::vector<fs::path> files;
  trainer::RowOptions rows;
  int64_t count = 3;
};

struct TokenizeCommand {
  std::string model;
  fs::path prompts;
  data::PromptOptions options;
};

void preview(const PreviewCommand& command) {
  const fs::path folder = hub::resolve_model(command.model, hub::RequiredFiles::Metadata);
  const auto alone = comm::single_rank();
  const trainer::RowReader reader(command.rows, folder, models::read_model_config(folder), std::nullopt,
                                  *alone);
  const data::Dataset rows = reader.read(data_files::resolve(command.files, data_files::Use::Training).paths);
  for (int64_t row = 0; row < std::min(command.count, rows.size()); ++row) {
    std::cout << rows.preview(row, ::isatty(STDOUT_FILENO) != 0) << "\n\n";
  }
  std::cout << rows.summary() << '\n' << std::flush;  // Before any warning.
  if (const auto fault = rows.never_ending_replies()) log_warning("training will refuse this: ", *fault);
  rows.require_whole_replies();
}

void tokenize(TokenizeCommand& command) {
  command.options.model_folder = hub::resolve_model(command.model, hub::RequiredFiles::Metadata);
  for (const auto& ids : data::read_prompts(command.prompts, command.options)) {
    std::cout << Json(ids).dump() << '\n';
  }
}

}  // namespace

void add_preview(CLI::App& app) {
  const auto command = std::make_shared<PreviewCommand>();
  CLI::App& flags = *app.add_subcommand("preview", "Check training data, and show which tokens are trained");
  add_model_flag(flags, command->model);
  add_data_flags(flags, command->files, command->rows);
  add_objective_flag(flags, command->rows);
  const CLI::Option* room = flags
                                .add_option("--max-new-tokens", command->rows.max_new_tokens,
                                            "The room that a prompt of grpo must leave")
                                ->check(at_least(1))
                                ->capture_default_str();
  flags.add_option("--rows", command->count, "How many rows to show")
      ->check(at_least(0))
      ->capture_default_str();
  flags.callback([command, room] {
    require(room->empty() || command->rows.objective == data::ObjectiveKind::Grpo,
            "--max-new-tokens is for --objective grpo; leave it out, or change --objective");
    preview(*command);
  });
}

void add_tokenize(CLI::App& app) {
  const auto command = std::make_shared<TokenizeCommand>();
  CLI::App& flags = *app.add_subcommand("tokenize", "Print each prompt's token ids as a JSON array");
  add_model_flag(flags, command->model);
  add_path(flags, "--prompts", command->prompts, "A data file with prompt, messages or input_ids")
      ->required();
  flags.add_flag("--chat", command->options.chat, "Take each prompt as a user's turn");
  add_chat_template_flag(flags, command->options.chat_template);
  flags.callback([command] { tokenize(*command); });
}

}  // namespace shoal::cli
