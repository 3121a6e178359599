#include "shoal/io/text/tokenizer_config.h"

#include "shoal/core/error.h"

namespace shoal::text {
namespace {

using SpecialTokens = std::map<std::string, std::string>;

// A token is a string, or an object with the string as its "content".
void set_token(const std::string& name, const Json& value, const fs::path& path, SpecialTokens& tokens) {
  if (value.is_null()) {
    tokens.erase(name);
    return;
  }
  const Json& content = value.contains("content") ? value["content"] : value;
  require(content.is_string(), path, ": \"", name,
          "\" must be a string or an object with a \"content\" string");
  tokens[name] = content;
}

void set_tokens(const Json& file, const fs::path& path, SpecialTokens& tokens) {
  for (const auto& [key, value] : file.items()) {
    if (key.ends_with("_token") && !value.is_boolean()) {  // Not switches such as add_bos_token.
      set_token(key, value, path, tokens);
    } else if ((key == "extra_special_tokens" || key == "model_specific_special_tokens") &&
               value.is_object()) {
      for (const auto& [name, token] : value.items()) set_token(name, token, path, tokens);
    }
  }
}

constexpr const char* kConfigFile = "tokenizer_config.json";
constexpr const char* kGenericClass = "PreTrainedTokenizerFast";  // Known to every transformers release.

constexpr const char* kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kFirstPattern = "/pre_tokenizer/pretokenizers/0/pattern/Regex";

// Null if it is absent.
LargeJson value_at(const LargeJson& json, const char* pointer) {
  const LargeJson::json_pointer path(pointer);
  return json.contains(path) ? json[path] : LargeJson();
}

// Whether Qwen's class with this pattern of `words` would build the same steps as the file has.
bool has_qwens_steps(const LargeJson& file, const char* words) {
  const auto is = [&](const char* pointer, const LargeJson& value) {
    return value_at(file, pointer) == value;
  };
  return is("/normalizer/type", "NFC") && value_at(file, "/pre_tokenizer/pretokenizers").size() == 2 &&
         is(kFirstPattern, words) && is("/pre_tokenizer/pretokenizers/0/behavior", "Isolated") &&
         is("/pre_tokenizer/pretokenizers/1/type", "ByteLevel") &&
         is("/pre_tokenizer/pretokenizers/1/add_prefix_space", false) &&
         is("/pre_tokenizer/pretokenizers/1/use_regex", false) && !is("/model/ignore_merges", true);
}

// Writes out the defaults of the named class, which the generic class lacks.
void state_defaults(Json& config, const LargeJson& file, const Json& model_config) {
  for (const std::string name : {"bos_token", "eos_token"}) {
    const Json ids = model_config.value(name + "_id", Json());
    if (config.contains(name) || ids.empty()) continue;
    // Naming a token that is not an added token would change how text is split.
    for (const LargeJson& token : value_at(file, "/added_tokens")) {
      if (value_at(token, "/id") == LargeJson(ids.front())) config[name] = value_at(token, "/content");
    }
  }
  const std::string name = config.value("tokenizer_class", Json()).dump();
  for (const char* pads_left : {"Llama", "Gemma", "Cohere"}) {
    if (name.find(pads_left) != std::string::npos) config.emplace("padding_side", "left");
  }
  config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
}

}  // namespace

Json read_tokenizer_settings(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json file = read_json_file(path);
  require(file.is_object(), path, " must hold a JSON object");
  return file;
}

SpecialTokens read_special_tokens(const fs::path& model_folder) {
  const fs::path config_path = model_folder / "tokenizer_config.json";
  const fs::path map_path = model_folder / "special_tokens_map.json";
  const Json config = read_tokenizer_settings(config_path);
  // As in transformers, the older special_tokens_map.json wins unless the config has added_tokens_decoder.
  const bool config_wins = config.contains("added_tokens_decoder");
  SpecialTokens tokens;
  if (!config_wins) set_tokens(config, config_path, tokens);
  set_tokens(read_tokenizer_settings(map_path), map_path, tokens);
  if (config_wins) set_tokens(config, config_path, tokens);
  return tokens;
}

bool fix_mistral_regex(LargeJson& file, const Json& settings, const Json& model_config) {
  constexpr size_t kLeastVocabulary = 100'001;  // Mistral's smaller ones are SentencePiece's.
  const LargeJson::json_pointer pattern(kFirstPattern), vocabulary("/model/vocab");
  if (settings.value("fix_mistral_regex", Json()) != true || !file.contains(pattern) ||
      !file.contains(vocabulary) || file[vocabulary].size() < kLeastVocabulary ||
      model_config.value("model_type", Json()) != "mistral3") {
    return false;
  }
  const Json version = model_config.value("transformers_version", Json());
  if (version.is_string() && !version.get_ref<const std::string&>().starts_with("4.")) return false;
  file[pattern] = kTekkenWords;
  return true;
}

void pin_tokenizer(std::map<fs::path, std::string>& files, const Json& model_config) {
  if (!files.contains("tokenizer.json")) return;
  Json original = Json::object();
  LargeJson file;
  try {
    if (files.contains(kConfigFile)) original = parse_json(files[kConfigFile], kConfigFile);
    file = parse_json<LargeJson>(files["tokenizer.json"], "tokenizer.json");
  } catch (const InputError&) {
    return;  // No text was tokenized with these files, so there are no ids to keep.
  }
  if (!original.is_object()) return;

  if (fix_mistral_regex(file, original, model_config)) files["tokenizer.json"] = file.dump();

  Json config = original;
  config.erase("auto_map");  // It names Python files, which are not copied.
  for (const char* changes_ids : {"split_special_tokens", "fix_mistral_regex"}) {
    if (config.value(changes_ids, Json()) == true) config.erase(changes_ids);
  }
  const Json name = config.value("tokenizer_class", Json());
  const Json type = model_config.value("model_type", Json());
  const bool is_qwen35 = type == "qwen3_5" || type == "qwen3_5_moe" || type == "qwen3_5_moe_text";
  const bool has_forced_class = type == "qwen2" || is_qwen35;
  const bool qwens_class_fits =
      (has_forced_class || name == "Qwen2Tokenizer" || name == "Qwen2TokenizerFast") &&
      has_qwens_steps(file, is_qwen35 ? kQwen35Words : kQwen2Words) &&
      config.value("add_prefix_space", Json()) != true;
  if (!qwens_class_fits) {
    if (name != kGenericClass && name != "TokenizersBackend") {
      state_defaults(config, file, model_config);
      config["tokenizer_class"] = kGenericClass;
    }
    // For these types, AutoTokenizer obeys tokenizer_class only if auto_map is set. It loads no code by
    // default.
    if (has_forced_class) config["auto_map"] = {{"AutoTokenizer", Json::array({kGenericClass, nullptr})}};
  }
  if (config != original) files[kConfigFile] = config.dump(2) + "\n";
}

}  // namespace shoal::text
