#include "shoal/io/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>

#include "shoal/core/strings.h"

namespace shoal::hub {
namespace {

constexpr long kDefaultStallSeconds = 15;
constexpr long kMaxStallSeconds = 3600;

std::optional<std::string> first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = environment(name)) return value;
  }
  return std::nullopt;
}

bool is_on(const std::optional<std::string>& value) {
  const std::string word = to_lower(value.value_or(""));
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

// Container files and job scripts often leave a `~` for the program to expand.
fs::path expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  if (const auto home = environment("HOME")) return *home + path.substr(1);
  const passwd* user = ::getpwuid(::getuid());
  require(user != nullptr, "there is no home folder to keep downloads in; set HF_HOME");
  return user->pw_dir + path.substr(1);
}

std::string read_endpoint() {
  std::string endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  require(endpoint.starts_with("https://") || endpoint.starts_with("http://"), "HF_ENDPOINT is \"", endpoint,
          "\", but must start with https:// or http://");
  return endpoint;
}

void read_token(const std::string& hf_home, Settings& settings) {
  std::string source = environment("HF_TOKEN") ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
  std::string token = environment(source.c_str()).value_or("");
  if (token.empty()) {
    const fs::path file = expand_home(environment("HF_TOKEN_PATH").value_or(hf_home + "/token"));
    // In a shared HF_HOME the file may be somebody else's.
    if (::access(file.c_str(), R_OK) == 0) token = read_text_file(file);
    source = concat(file);
  }
  token = std::string(trimmed(token));
  if (token.empty()) return;
  require(std::all_of(token.begin(), token.end(), [](char letter) { return letter > ' ' && letter <= '~'; }),
          source, " must hold one token and nothing else");
  settings.token = token;
  settings.token_source = source;
}

long read_stall_seconds() {
  const auto text = environment("HF_HUB_DOWNLOAD_TIMEOUT");
  if (!text) return kDefaultStallSeconds;
  const long seconds = parse_number<long>(*text).value_or(0);
  require(seconds > 0, "HF_HUB_DOWNLOAD_TIMEOUT is \"", *text,
          "\", but must be a whole number of seconds above 0");
  return std::min(seconds, kMaxStallSeconds);
}

}  // namespace

Settings settings_from_environment() {
  const std::string hf_home =
      environment("HF_HOME").value_or(environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface");
  Settings settings{
      .endpoint = read_endpoint(),
      .withholds_token = is_on(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
      .cache = expand_home(first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(hf_home + "/hub")),
      .ca_bundle = first_set({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .ca_folder = environment("SSL_CERT_DIR"),
      .stall_seconds = read_stall_seconds(),
      .offline = is_on(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})),
      .show_progress = !is_on(environment("HF_HUB_DISABLE_PROGRESS_BARS")),
      .uses_links = !is_on(environment("HF_HUB_DISABLE_SYMLINKS")),
  };
  if (!settings.withholds_token) read_token(hf_home, settings);
  return settings;
}

}  // namespace shoal::hub
