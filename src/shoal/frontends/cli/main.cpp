#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "shoal/core/file.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/launch/report.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal::cli {
namespace {

// With OMP_PROC_BIND or OMP_PLACES set, loading the OpenMP runtime pins the main thread to one core, which
// every later thread and rank would inherit. So the affinity is saved before any library is initialized.
std::array<cpu_set_t, 8> cpus_at_start;
void note_cpus() { ::sched_getaffinity(0, sizeof(cpus_at_start), cpus_at_start.data()); }
void restore_cpus() { ::sched_setaffinity(0, sizeof(cpus_at_start), cpus_at_start.data()); }
[[gnu::used, gnu::section(".preinit_array")]] void (*const before_libraries)() = note_cpus;

// LibTorch's static destructors unregister thousands of operators, which is a third of a short command's
// time. Exit handlers run in reverse order, so whatever main creates or registers later is still cleaned up
// first.
void skip_library_destructors() {
  const auto exit_now = [](int status, void* /*argument*/) {
    std::fflush(nullptr);
    ::_exit(status);
  };
  ::on_exit(exit_now, nullptr);
}

// Formats help without CLI11's notes on which flags need or exclude others, which errors report when needed.
class Help final : public CLI::Formatter {
 public:
  Help() { column_width(32); }

  std::string make_option_opts(const CLI::Option* option) const override {
    if (option->get_type_size() == 0) return "";
    const std::string type = option->get_type_name();
    return " " + type.substr(0, type.find(':'));
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    const std::string& usual = option->get_default_str();
    if (option->get_required()) return option->get_description() + " (required)";
    return option->get_description() + (usual.empty() ? "" : "; by default " + usual);
  }
};

// A flag's name is defined with dashes, and may be given with underscores.
std::string with_dashes(std::string word) {
  if (word.starts_with("--")) std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
  return word;
}

// Returns the path of a copy in memory, which lasts as long as this process and which its ranks inherit.
std::string copy_in_memory(const fs::path& pipe) {
  const int copy = ::memfd_create("shoal", 0);
  if (copy < 0) fail("cannot copy ", pipe, ": ", errno_text());
  std::string path = concat("/proc/self/fd/", copy);
  File(path, File::Mode::Replace).write(read_file(pipe));
  return path;
}

// Every rank reads the files of these flags, some of them twice, but a pipe can be read only once.
std::vector<std::string> with_pipes_copied(std::vector<std::string> arguments) {
  constexpr std::array<std::string_view, 5> kFlags = {"--config", "--deepspeed-config", "--lora-config",
                                                      "--chat-template", "--generation-config"};
  if (arguments.size() > 1 && arguments[1] == "launch") return arguments;  // They are its program's.
  for (size_t i = 1; i < arguments.size(); ++i) {
    const size_t sign = arguments[i].find('=');
    if (std::ranges::count(kFlags, with_dashes(arguments[i].substr(0, sign))) == 0) continue;
    const bool is_joined = sign != std::string::npos;
    if (!is_joined && ++i == arguments.size()) break;
    const size_t start = is_joined ? sign + 1 : 0;
    const fs::path path = arguments[i].substr(start);
    std::error_code missing;  // The flag's reader reports that.
    if (fs::is_fifo(path, missing)) arguments[i] = arguments[i].substr(0, start) + copy_in_memory(path);
  }
  return arguments;
}

struct CommandLine {
  std::vector<std::string> own;      // Reversed, as CLI11 expects.
  std::vector<std::string> program;  // The command that `launch` starts, unmodified.
};

bool takes_value(const CLI::App& command, const std::string& flag) {
  const CLI::Option* option = command.get_option_no_throw(flag);
  return option != nullptr && option->get_items_expected_min() > 0;
}

CommandLine prepare(const CLI::App& app, const std::vector<std::string>& arguments) {
  const std::vector<const CLI::App*> named = app.get_subcommands(
      [&](const CLI::App* command) { return arguments.size() > 1 && command->check_name(arguments[1]); });
  const CLI::App& command = named.empty() ? app : *named.front();
  CommandLine line;
  for (auto next = arguments.begin() + 1; next != arguments.end(); ++next) {
    if (command.get_name() == "launch" && !line.own.empty() && (*next == "--" || !next->starts_with('-'))) {
      line.program.assign(*next == "--" ? next + 1 : next, arguments.end());
      break;
    }
    const std::string& word = line.own.emplace_back(with_dashes(*next));
    if (word.starts_with('-') && takes_value(command, word) && next + 1 != arguments.end()) {
      line.own.push_back(*++next);
    }
  }
  std::reverse(line.own.begin(), line.own.end());
  return line;
}

// This takes precedence over the parser's error, because a required flag that seems missing is often
// misspelt.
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
  CLI::App app("Fine-tunes and serves Hugging Face language models over many ranks.", "shoal");
  app.set_version_flag("--version", SHOAL_VERSION);
  app.require_subcommand(1);
  app.formatter(std::make_shared<Help>());
  CommandLine line;
  add_train(app, arguments);
  add_eval(app, arguments);
  add_plan(app);
  add_generate(app, arguments);
  add_serve(app, arguments);
  add_export(app);
  add_import(app);
  add_launch(app, line.program);
  add_preview(app);
  add_tokenize(app);
  add_report(app);
  // These commands do more than print, so they keep running when their output is closed.
  for (const char* name : {"train", "serve", "export", "import", "launch"}) {
    app.get_subcommand(name)->preparse_callback([](size_t /*arguments*/) { launch::ignore_write_signals(); });
  }
  try {
    line = prepare(app, arguments);
    app.parse(line.own);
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
  shoal::cli::restore_cpus();
  shoal::cli::skip_library_destructors();
  try {
    return shoal::cli::run(shoal::cli::with_pipes_copied({argv, argv + argc}));
  } catch (const std::exception& error) {
    return shoal::launch::report_failure(error);
  }
}
