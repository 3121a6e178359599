#pragma once

#include <CLI/CLI.hpp>

#include "shoal/core/rank_environment.h"
#include "shoal/models/format_names.h"
#include "shoal/training/trainer/options.h"

// Flags and helpers that several commands share.
namespace shoal::cli {

// Both accept whole numbers only, and refuse the rest with a plain message.
CLI::Validator between(int64_t least, int64_t most);
CLI::Validator at_least(int64_t least);

// Parses a size such as "24GB", "1.5 GiB" or a number of bytes.
double parse_size(const std::string& flag, const std::string& text);

template <typename Bytes>
void add_size(CLI::App& command, const std::string& flag, Bytes& bytes, const std::string& help) {
  const auto set = [&bytes, flag](const std::string& text) {
    bytes = std::min(parse_size(flag, text), 1e18);
  };
  command.add_option_function<std::string>(flag, set, help)->type_name("SIZE");
}

// Binds a path or an optional path. CLI11's own conversion would cut a path at its first space.
template <typename Path>
CLI::Option* add_path(CLI::App& command, const std::string& name, Path& path, const std::string& help) {
  const auto set = [&path, name](const std::string& text) {
    require(!text.empty(), name, " is empty; give a path");
    path = text;
  };
  return command.add_option_function<std::string>(name, set, help)->type_name("PATH");
}

// Binds a path flag that may be repeated.
CLI::Option* add_paths(CLI::App& command, const std::string& name, std::vector<fs::path>& paths,
                       const std::string& help);

void add_model_flag(CLI::App& command, std::string& model);
void add_base_flag(CLI::App& command, std::optional<std::string>& base);
void add_dtype_flag(CLI::App& command, std::optional<DType>& dtype);
void add_quantize_flag(CLI::App& command, models::QuantizationChoice& quantization);
void add_chat_template_flag(CLI::App& command, std::optional<fs::path>& file);
void add_data_flags(CLI::App& command, std::vector<fs::path>& files, trainer::RowOptions& rows);

// Returns the flags that were given, once they have been parsed.
report::Command typed_command(const CLI::App& flags, const std::string& program);

// Returns this process's rank. If `flag` asked for `count` ranks and no launcher has started them, it runs
// them instead, and then ends the command with their exit code.
RankInfo start_or_join_ranks(std::string_view flag, std::optional<int> count,
                             const std::vector<std::string>& arguments);

// If a stop signal has been caught, ends the command with that signal's exit code.
void exit_if_stopped();

}  // namespace shoal::cli
