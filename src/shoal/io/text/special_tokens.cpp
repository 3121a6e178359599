#include "shoal/io/text/special_tokens.h"

#include "shoal/core/error.h"

namespace shoal::text {
namespace {

using Tokens = std::map<std::string, std::string>;

// A token is a string, or an object with the string as its "content".
void set_token(const std::string& name, const Json& value, const fs::path& path, Tokens& tokens) {
  if (value.is_null()) {
    tokens.erase(name);
    return;
  }
  const Json& content = value.contains("content") ? value["content"] : value;
  require(content.is_string(), path, ": \"", name,
          "\" must be a string or an object with a \"content\" string");
  tokens[name] = content;
}

void set_tokens(const Json& file, const fs::path& path, Tokens& tokens) {
  for (const auto& [key, value] : file.items()) {
    if (key.ends_with("_token") && !value.is_boolean()) {  // Not switches such as add_bos_token.
      set_token(key, value, path, tokens);
    } else if ((key == "extra_special_tokens" || key == "model_specific_special_tokens") &&
               value.is_object()) {
      for (const auto& [name, token] : value.items()) set_token(name, token, path, tokens);
    }
  }
}

}  // namespace

Json read_tokenizer_settings(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json file = read_json_file(path);
  require(file.is_object(), path, " must hold a JSON object");
  return file;
}

Tokens read_special_tokens(const fs::path& model_folder) {
  const fs::path config_path = model_folder / "tokenizer_config.json";
  const fs::path map_path = model_folder / "special_tokens_map.json";
  const Json config = read_tokenizer_settings(config_path);
  // As in transformers, the older special_tokens_map.json wins unless the config has added_tokens_decoder.
  const bool config_wins = config.contains("added_tokens_decoder");
  Tokens tokens;
  if (!config_wins) set_tokens(config, config_path, tokens);
  set_tokens(read_tokenizer_settings(map_path), map_path, tokens);
  if (config_wins) set_tokens(config, config_path, tokens);
  return tokens;
}

}  // namespace shoal::text
