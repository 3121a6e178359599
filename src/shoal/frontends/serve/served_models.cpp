#include "shoal/frontends/serve/served_models.h"

#include <map>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/models/folder.h"

namespace shoal::serve {
namespace {

std::optional<text::Tokenizer> find_tokenizer(const data::Encoder& encoder, const fs::path& folder) {
  if (models::has_tokenizer(folder)) return encoder.tokenizer();
  return std::nullopt;
}

void warn_of_missing_files(const data::Encoder& encoder, const fs::path& folder) {
  if (!models::has_tokenizer(folder)) {
    log_warning(folder, " has no tokenizer.json, so prompts must be token ids, and replies have no text");
  }
  try {
    encoder.chat_template();
  } catch (const InputError& error) {
    log_warning("chat requests will be refused: ", error.what());
  }
}

std::optional<fs::path> choose_template(const ModelChoices& choices, const std::optional<fs::path>& own) {
  return choices.chat_template ? choices.chat_template : own;
}

// Everything that an Encoder reads. Adapters usually hold copies of one tokenizer, which takes far more
// memory and time to load than they do.
models::AuxiliaryFiles text_files(const fs::path& folder, const std::optional<fs::path>& own_template) {
  models::AuxiliaryFiles files = models::read_auxiliary_files(folder);
  files.erase("generation_config.json");
  if (fs::exists(folder / "config.json")) files["config.json"] = read_file(folder / "config.json");
  if (own_template) files["the adapter's template"] = read_file(*own_template);
  return files;
}

int64_t resolve_max_length(std::optional<int64_t> asked, const inference::ReplyContext& engine) {
  const int64_t positions = engine.model.max_positions;
  if (!asked) return std::min(positions, engine.cache_tokens);
  require(*asked <= positions || !engine.model.has_position_limit, "--max-length is ", *asked,
          ", but the model has ", positions, " positions; lower it");
  require(*asked <= engine.cache_tokens, "--max-length is ", *asked, ", but the KV cache holds ",
          engine.cache_tokens, " tokens; lower it, or raise --kv-cache-tokens");
  return *asked;
}

}  // namespace

ServedModels::ServedModels(const ModelChoices& choices, inference::ModelRunner& runner,
                           const inference::EngineConfig& config, int64_t max_sequences)
    : engine_(runner, config,
              find_tokenizer(encoders_.emplace_back(runner.info().text_folder,
                                                    choose_template(choices, runner.info().chat_template)),
                             runner.info().text_folder),
              choices.generation_config) {
  const inference::ModelInfo& info = runner.info();
  const int64_t max_length = resolve_max_length(choices.max_length, engine_.context());
  const auto add = [&](const std::string& name, const data::Encoder& encoder, nn::AdapterId adapter) {
    models_.push_back({.name = name,
                       .created = std::time(nullptr),
                       .encoder = encoder,
                       .engine = engine_.context(adapter),
                       .max_length = max_length,
                       .max_sequences = max_sequences,
                       .adapter = adapter});
  };
  warn_of_missing_files(encoders_.front(), info.text_folder);
  add(choices.name, encoders_.front(), nn::kOwnAdapter);

  std::map<models::AuxiliaryFiles, size_t> first_with_files;  // An index into `models_`.
  if (!info.adapters.empty()) first_with_files[text_files(info.text_folder, info.chat_template)] = 0;
  for (nn::AdapterId adapter = 1; adapter <= std::ssize(info.adapters); ++adapter) {
    const fs::path& folder = info.adapters[adapter - 1].text_folder;
    const std::optional<fs::path>& own_template = info.adapters[adapter - 1].chat_template;
    const auto [first, is_new] =
        first_with_files.try_emplace(text_files(folder, own_template), models_.size());
    const data::Encoder& encoder =
        is_new ? encoders_.emplace_back(folder, choose_template(choices, own_template))
               : models_[first->second].encoder;
    if (is_new) warn_of_missing_files(encoder, folder);
    const std::optional<text::Tokenizer> tokenizer = find_tokenizer(encoder, folder);
    engine_.add_context(
        adapter, tokenizer,
        is_new ? grammar::Compiler(tokenizer, info.vocabulary_size) : models_[first->second].engine.grammars,
        choices.generation_config);
    add(choices.adapter_names.at(adapter - 1), encoder, adapter);
  }
}

const ServedModel& ServedModels::choose(const Body& body) const {
  const Json* given = body.find("model");
  if (given == nullptr) return base();
  if (!given->is_string()) body.refuse("model", "it must be a string");
  const auto& name = given->get_ref<const std::string&>();
  if (name.empty()) return base();
  const auto found = std::ranges::find(models_, name, &ServedModel::name);
  if (found != models_.end()) return *found;
  std::vector<std::string> names;
  names.reserve(models_.size());
  for (const ServedModel& model : models_) names.push_back(concat('"', model.name, '"'));
  throw ApiError(404, concat("this server has only the model", names.size() > 1 ? "s " : " ", join(names)),
                 "model", "model_not_found");
}

Json ServedModels::describe(const ServedModel& model) const {
  Json card = {{"id", model.name},
               {"object", "model"},
               {"created", model.created},
               {"owned_by", "shoal"},
               {"max_model_len", model.max_length}};
  if (&model != &base()) card["parent"] = base().name;
  return card;
}

}  // namespace shoal::serve
