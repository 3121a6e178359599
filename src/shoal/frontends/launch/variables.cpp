#include "shoal/frontends/launch/variables.h"

#include <unistd.h>

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

constexpr std::string_view kForwardedPrefixes[] = {"DS_",  "GLOO_", "HF_",    "MLFLOW", "MV2",
                                                   "NCCL", "OMP_",  "PYTHON", "SHOAL_", "UCX"};

// Returns the length of the variable name at the start of `text`.
size_t name_length(std::string_view text) {
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text.front())) != 0) return 0;
  const auto is_part = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return std::find_if_not(text.begin(), text.end(), is_part) - text.begin();
}

std::string expanded(std::string_view text, const Variables& known) {
  std::string result;
  for (size_t dollar = 0; (dollar = text.find('$')) != std::string_view::npos;) {
    result += text.substr(0, dollar);
    text.remove_prefix(dollar + 1);
    const size_t brace = text.starts_with('{') ? 1 : 0;
    const size_t length = name_length(text.substr(brace));
    if (length == 0 || (brace == 1 && !text.substr(brace + length).starts_with('}'))) {
      result += '$';
    } else {
      result += value_of(known, std::string(text.substr(brace, length))).value_or("");
      text.remove_prefix(length + 2 * brace);
    }
  }
  return result += text;
}

// Handles surrounding quotes and a trailing comment as a shell does. Returns nothing for a stray quote.
std::optional<std::string> parse_value(std::string_view text, const Variables& known) {
  if (const std::string_view value = trimmed(text); value.starts_with('"') || value.starts_with('\'')) {
    const size_t end = value.find(value.front(), 1);
    if (end == std::string_view::npos) return std::nullopt;
    const std::string_view rest = trimmed(value.substr(end + 1));
    if (!rest.empty() && !rest.starts_with('#')) return std::nullopt;
    const std::string_view inside = value.substr(1, end - 1);
    return value.front() == '"' ? expanded(inside, known) : std::string(inside);
  }
  return expanded(trimmed(text.substr(0, std::min(text.find(" #"), text.find("\t#")))), known);
}

}  // namespace

Variables own_variables() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t sign = text.find('='); sign != std::string_view::npos) {
      variables.emplace(text.substr(0, sign), text.substr(sign + 1));
    }
  }
  return variables;
}

void set_own_variables(const Variables& variables) {
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
}

std::optional<std::string> value_of(const Variables& variables, const std::string& name) {
  const auto found = variables.find(name);
  if (found == variables.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

std::vector<fs::path> environment_files(const Variables& own, const fs::path& folder) {
  const std::optional<std::string> renamed = value_of(own, "DS_ENV_FILE");
  std::vector<fs::path> files;
  for (const fs::path& place : {fs::path(value_of(own, "HOME").value_or(folder)), folder}) {
    const fs::path file = place / renamed.value_or(".deepspeed_env");
    std::error_code unreachable;
    if (fs::exists(file, unreachable) && (files.empty() || !fs::equivalent(files[0], file))) {
      files.push_back(file);
    }
  }
  require(!renamed || !files.empty(), "DS_ENV_FILE is \"", renamed.value_or(""),
          "\", but neither the home folder nor the working folder has that file");
  return files;
}

Variables read_environment_files(const std::vector<fs::path>& files, const Variables& own) {
  Variables read;
  Variables known = own;
  for (const fs::path& file : files) {
    for (const Line& line : read_lines(file)) {
      std::string_view text = line.text;
      if (constexpr std::string_view kExport = "export "; text.starts_with(kExport)) {
        text = trimmed(text.substr(kExport.size()));
      }
      const std::string name(text.substr(0, name_length(text)));
      text = trimmed(text.substr(name.size()));
      const std::optional<std::string> value =
          text.starts_with('=') ? parse_value(text.substr(1), known) : std::nullopt;
      // The line is not shown, as it may hold a secret.
      require(!name.empty() && value, file, " line ", line.number, " is not NAME=VALUE or NAME=\"VALUE\"");
      read[name] = known[name] = *value;
    }
  }
  return read;
}

Variables forwarded_variables(const Variables& own, const fs::path& folder) {
  Variables forwarded;
  for (const auto& variable : own) {
    for (const std::string_view prefix : kForwardedPrefixes) {
      if (variable.first.starts_with(prefix)) forwarded.insert(variable);
    }
  }
  const std::optional<std::string> path = value_of(own, "PYTHONPATH");
  forwarded["PYTHONPATH"] = folder.string() + (path ? ":" + *path : "");
  return forwarded;
}

}  // namespace shoal::launch
