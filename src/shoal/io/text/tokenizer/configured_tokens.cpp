// Reads the added tokens in tokenizer_config.json, special_tokens_map.json and added_tokens.json.

#include <charconv>
#include <map>
#include <unordered_map>

#include "shoal/io/text/tokenizer/definition.h"
#include "shoal/io/text/tokenizer_config.h"

namespace shoal::text {
namespace {

using AddedEntry = TokenizerDefinition::AddedEntry;

// Those of the config's added_tokens_decoder, or else of the older added_tokens.json, by their stated ids.
std::map<int32_t, AddedEntry> numbered_tokens(const Json& config, const fs::path& model_folder) {
  std::map<int32_t, AddedEntry> tokens;
  const auto add = [&](LargeJson entry, LargeJson id) {
    require(entry.is_object(), "the token with id ", id, " must be an object with a \"content\"");
    entry["id"] = std::move(id);
    const AddedEntry addition = parse_added_token(entry);
    tokens[addition.token.id] = addition;
  };
  if (config.contains("added_tokens_decoder")) {
    for (const auto& [key, entry] : config["added_tokens_decoder"].items()) {
      uint32_t id = 0;
      require(std::from_chars(key.data(), key.data() + key.size(), id).ec == std::errc(),
              R"("added_tokens_decoder" has the key ")", key, "\", but its keys are token ids");
      add(entry, id);
    }
  } else {
    const Json listed = read_tokenizer_settings(model_folder / "added_tokens.json");
    for (const auto& [content, id] : listed.items()) add({{"content", content}}, id);
  }
  return tokens;
}

// The standard names come first, then a model's own, and then the tokens without a name.
std::vector<AddedEntry> named_tokens(const Json& settings) {
  std::vector<AddedEntry> tokens;
  const auto add = [&](const Json& value) {
    if (!value.is_string() && !value.contains("content")) return;
    LargeJson entry = value.is_string() ? LargeJson{{"content", value.get<std::string>()}} : LargeJson(value);
    entry.update({{"id", 0U}, {"special", true}});
    tokens.push_back(parse_added_token(entry));
    tokens.back().token.id = kNoToken;
  };
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    add(settings.value(name, Json()));
  }
  for (const auto& [name, value] : settings.items()) {
    if (name.ends_with("_token")) add(value);
  }
  for (const char* list :
       {"model_specific_special_tokens", "extra_special_tokens", "additional_special_tokens"}) {
    for (const Json& value : settings.value(list, Json())) add(value);
  }
  return tokens;
}

}  // namespace

void add_configured_tokens(const fs::path& model_folder, TokenizerDefinition& definition) {
  Json settings = read_tokenizer_settings(model_folder / "tokenizer_config.json");
  const bool is_recent = settings.contains("added_tokens_decoder");
  if (!is_recent) settings.update(read_tokenizer_settings(model_folder / "special_tokens_map.json"));

  std::vector<AddedEntry>& additions = definition.additions;
  std::unordered_map<std::string, size_t> places;
  for (size_t place = 0; place < additions.size(); ++place) places[additions[place].content] = place;
  const auto add = [&](const AddedEntry& addition, bool replaces_flags) {
    if (addition.content.empty()) return;
    const auto [place, is_new] = places.try_emplace(addition.content, additions.size());
    if (is_new) return additions.push_back(addition);
    AddedEntry& known = additions[place->second];
    const bool special = known.special || addition.special;
    if (replaces_flags) known = addition;
    known.special = special;
  };
  try {
    for (const auto& [id, addition] : numbered_tokens(settings, model_folder)) add(addition, is_recent);
    for (const AddedEntry& addition : named_tokens(settings)) add(addition, false);
  } catch (const InputError& error) {
    reject("among the tokens that tokenizer_config.json and its neighbours in ", model_folder, " list, ",
           error.what());
  }
}

}  // namespace shoal::text
