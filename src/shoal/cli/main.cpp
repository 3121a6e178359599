#include <algorithm>
#include <iostream>

#include "shoal/base/strings.h"
#include "shoal/cli/commands.h"
#include "shoal/launch/failure.h"

namespace shoal::cli {
namespace {

// Flags are defined with dashes, and accept underscores too. CLI11 takes the arguments last first.
std::vector<std::string> for_parser(const std::vector<std::string>& arguments) {
  std::vector<std::string> reversed(arguments.rbegin(), arguments.rend() - 1);
  for (std::string& argument : reversed) {
    if (argument.starts_with("--")) {
      std::replace(argument.begin(), std::find(argument.begin(), argument.end(), '='), '_', '-');
    }
  }
  return reversed;
}

// Checked before the parser's own rules, since a misspelt flag is the cause when a required one seems
// missing.
void refuse_unknown(const CLI::App& app) {
  const bool in_command = !app.get_subcommands().empty();
  const CLI::App& scope = in_command ? *app.get_subcommands().front() : app;
  const std::vector<std::string> unknown = app.remaining(true);
  if (unknown.empty()) return;
  std::vector<std::string> known;
  for (const CLI::Option* option : scope.get_options()) known.push_back(option->get_name());
  for (const CLI::App* command : scope.get_subcommands(nullptr)) known.push_back(command->get_name());
  const std::optional<std::string> likely = closest_match(unknown.front(), known);
  reject("unknown argument ", unknown.front(), likely ? "; did you mean " + *likely + "?" : "; see --help");
}

int run(const std::vector<std::string>& arguments) {
  CLI::App app("Fine-tunes Hugging Face language models over many ranks.", "shoal");
  app.set_version_flag("--version", SHOAL_VERSION);
  app.require_subcommand(1);
  app.get_formatter()->column_width(36);
  add_train(app, arguments);
  add_generate(app, arguments);
  add_export(app);
  add_import(app);
  add_preview(app);
  add_tokenize(app);
  try {
    std::vector<std::string> reversed = for_parser(arguments);
    app.parse(reversed);
  } catch (const CLI::RuntimeError& ranks_ended) {
    return ranks_ended.get_exit_code();
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    refuse_unknown(app);
    reject(error.what(), "; see --help");
  }
  ensure(std::cout.flush().good(), "cannot write to standard output");
  return 0;
}

}  // namespace
}  // namespace shoal::cli

int main(int argc, char** argv) {
  try {
    return shoal::cli::run({argv, argv + argc});
  } catch (const std::exception& error) {
    return shoal::launch::report_failure(error);
  }
}
