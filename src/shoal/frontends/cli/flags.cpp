#include "shoal/frontends/cli/flags.h"

#include <cmath>
#include <limits>
#include <set>

#include "shoal/backend/comm/world.h"
#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/launch/local.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/io/config/lenient_json.h"

namespace shoal::cli {

CLI::Validator between(int64_t least, int64_t most) {
  const auto check = [least, most](const std::string& text) {
    const std::optional<int64_t> value = parse_number<int64_t>(text);
    if (value && *value >= least && *value <= most) return std::string();
    return concat("\"", text, "\" is not a whole number from ", least, " to ", most);
  };
  return {check, ""};
}

CLI::Validator at_least(int64_t least) { return between(least, std::numeric_limits<int32_t>::max()); }

double parse_size(const std::string& flag, const std::string& text) {
  const size_t unit_start = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::optional<double> number = config::parse_number(text.substr(0, unit_start));
  std::string unit = to_lower(text.substr(unit_start));
  std::erase(unit, ' ');
  if (number && (unit.empty() || unit == "b")) return *number;
  const size_t power = number ? std::string_view("kmgt").find(unit.front()) : std::string::npos;
  const std::string ending = unit.empty() ? "" : unit.substr(1);
  require(power != std::string::npos && (ending.empty() || ending == "b" || ending == "ib"), flag, " is \"",
          text, "\"; write a size such as 24GB or 80GiB");
  return *number * std::pow(ending == "b" ? 1000 : 1024, power + 1);
}

CLI::Option* add_paths(CLI::App& command, const std::string& name, std::vector<fs::path>& paths,
                       const std::string& help) {
  const auto set = [&paths](const std::vector<std::string>& texts) {
    paths.assign(texts.begin(), texts.end());
  };
  return command.add_option_function<std::vector<std::string>>(name, set, help)->type_name("PATH");
}

void add_model_flag(CLI::App& command, std::string& model) {
  command.add_option("--model", model, "A Hugging Face model: a folder or a hub name")
      ->required()
      ->type_name("MODEL");
}

void add_base_flag(CLI::App& command, std::optional<std::string>& base) {
  command.add_option("--base", base, "An adapter's base model, if not the one that it names")
      ->type_name("MODEL");
}

void add_dtype_flag(CLI::App& command, std::optional<DType>& dtype) {
  const auto set = [&dtype](const std::string& name) { dtype = models::parse_dtype(name, "--dtype"); };
  command.add_option_function<std::string>("--dtype", set, "fp32, bf16 or fp16; by default as stored");
}

void add_quantize_flag(CLI::App& command, models::QuantizationChoice& quantization) {
  const auto set = [&quantization](const std::string& name) {
    quantization.emplace(models::parse_quantization(name, "--quantize"));
  };
  command.add_option_function<std::string>(
      "--quantize", set,
      "int8, int4 or none: convert the frozen weights as they load; by default as an adapter was trained");
}

void add_chat_template_flag(CLI::App& command, std::optional<fs::path>& file) {
  add_path(command, "--chat-template", file, "A Jinja template to use instead of the model's");
}

void add_data_flags(CLI::App& command, std::vector<fs::path>& files, trainer::RowOptions& rows) {
  const auto add_columns = [&rows](const std::vector<std::string>& pairs) {
    for (const std::string& pair : pairs) {
      const size_t sign = pair.find('=');
      require(sign != std::string::npos, "--columns has \"", pair,
              "\"; write FIELD=NAME_IN_FILE, as in text=body");
      rows.columns[pair.substr(0, sign)] = pair.substr(sign + 1);
    }
  };
  add_paths(command, "--data", files,
            "A file, folder, glob or hub data set (owner/name[:config][:split]); repeatable")
      ->required();
  const auto set_train_on = [&rows](const std::string& name) { rows.train_on = data::parse_train_on(name); };
  command.add_option_function<std::string>("--train-on", set_train_on,
                                           "responses (the default), last-response, or all with the prompts");
  command.add_option("--seq-len", rows.seq_len, "The most tokens in a row")
      ->check(at_least(2))
      ->each([&rows](const std::string&) { rows.seq_len_given = true; })
      ->capture_default_str();
  const auto set_long_rows = [&rows](const std::string& name) {
    rows.long_rows = data::parse_long_rows(name);
  };
  command.add_option_function<std::string>(
      "--long-rows", set_long_rows, "split, drop or truncate; by default text is split, and no reply is cut");
  command
      .add_option_function<std::vector<std::string>>("--columns", add_columns, "The data's own field names")
      ->delimiter(',')
      ->type_name("FIELD=NAME,...");
  command.add_option("--ignore-fields", rows.ignored_fields, "Fields of rows and messages to train without")
      ->delimiter(',')
      ->type_name("NAME,...");
  add_chat_template_flag(command, rows.chat_template);
}

report::Command typed_command(const CLI::App& flags, const std::string& program) {
  std::error_code removed;  // The working folder may be gone.
  report::Command command{program, fs::current_path(removed)};
  std::set<const CLI::Option*> seen;
  for (const CLI::Option* option : flags.parse_order()) {
    if (!seen.insert(option).second) continue;
    for (const std::string& value : option->results()) {
      const bool is_switch = option->get_items_expected_min() == 0;
      // A switch may also be given a value, as in --keep-best=false.
      if (is_switch && !option->as<bool>()) continue;
      command.flags.push_back({option->get_name(), is_switch ? std::nullopt : std::optional(value)});
    }
  }
  return command;
}

RankInfo start_or_join_ranks(std::string_view flag, std::optional<int> count,
                             const std::vector<std::string>& arguments) {
  const std::optional<RankInfo> launched = rank_from_environment();
  if (!launched && count.value_or(1) > 1) throw CLI::RuntimeError(launch::run_local_ranks(*count, arguments));
  const RankInfo rank = comm::find_rank_info();
  require(count.value_or(rank.world_size) == rank.world_size, flag, " is ", count.value_or(0),
          ", but the launcher's WORLD_SIZE is ", rank.world_size, "; drop ", flag);
  mute_log(rank.rank != 0);
  return rank;
}

void exit_if_stopped() {
  if (launch::stop_requested()) throw CLI::RuntimeError(launch::exit_code_for(launch::stop_signal()));
}

}  // namespace shoal::cli
