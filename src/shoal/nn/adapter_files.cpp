// The methods of Adapter that check its settings, and that say how it is saved.
#include <algorithm>
#include <ranges>

#include "shoal/core/log.h"
#include "shoal/nn/adapter.h"

namespace shoal::nn {

void Adapter::check_selection() const {
  // PEFT lets a saved adapter name modules that the model lacks, so its tensors are checked instead.
  if (names_.is_saved()) return;
  for (const std::string& target : lora_.targets) {
    require(
        lora_.config || used_targets_.contains(target), "the LoRA target \"", target,
        "\" is not a linear layer or an embedding, such as q_proj; --lora-target-parameters adapts routers "
        "and experts, and --lora-train-full trains other modules");
  }
  for (const std::string& target : lora_.target_parameters) {
    require(used_parameters_.contains(target), "the LoRA target parameter \"", target,
            "\" is no weight of a linear layer, a router or experts; name one such as experts.gate_up_proj");
  }
  for (const std::string& module : lora_.modules_to_save) {
    require(used_modules_to_save_.contains(module), "there is no module \"", module,
            "\" to train in full; name one such as lm_head or input_layernorm");
  }
  if (!lora_.config) return;
  if (targets_.empty()) lora_.config->file().refuse("target_modules", "that leaves no module to adapt");
  for (const std::string& table : lora_.config->token_tables()) {
    const auto is_named = [&](const std::string& weight) { return module_of(weight).ends_with(table); };
    if (!is_named(kHeadName) && std::ranges::none_of(token_rows_ | std::views::keys, is_named)) {
      lora_.config->file().refuse(kTrainableTokens, concat("the model has no embedding ", table));
    }
  }
}

void Adapter::check_training() const {
  require(!own_.empty() || !trained_in_full_.empty(),
          "the adapter has nothing to train in the language model; start a new one with --lora-rank");
  const bool has_bias = lora_.config && lora_.config->has_lora_bias();
  require(plain_only_.empty() || !(lora_.dropout > 0 || lora_.uses_dora || has_bias), "LoRA on ", plain_only_,
          " cannot be trained with ",
          lora_.dropout > 0 ? "lora_dropout" : (has_bias ? "lora_bias" : "use_dora"),
          ", as in PEFT; turn that off, or leave the routers and experts out of the targets");
  if (!lora_.config) return;
  lora_.config->check_training();
  for (const auto& [weight, tokens] : token_rows_) {
    const Fields& file = lora_.config->file();
    if (std::set(tokens.ids.begin(), tokens.ids.end()).size() != tokens.ids.size()) {
      file.refuse(kTrainableTokens, "no token may be listed twice");
    }
    if (factors_.contains(weight) || trained_in_full_.contains(weight)) {
      file.refuse(kTrainableTokens,
                  concat("the adapter changes all of ", weight, " already; drop one of the two"));
    }
  }
  for (const std::string& target : lora_.targets) {
    if (!names_.is_saved() && !used_targets_.contains(target)) {
      log_warning(lora_.config->file().source(), ": the target \"", target,
                  "\" matches no module that LoRA can adapt");
    }
  }
}

std::vector<Adapter::SavedName> Adapter::saved_names(const std::string& parameter) const {
  const std::string head = module_of(names_.of(kHeadName));
  if (const auto own = own_.find(parameter); own != own_.end()) {
    std::vector<SavedName> names = {{own->second.saved_name}};
    // A tied head's factors are those of the embedding, exchanged and transposed.
    if (parameter == module_of(tied_embedding_) + kEmbeddingB) names.push_back({head + kLoraDown, true});
    if (parameter == module_of(tied_embedding_) + kEmbeddingA) names.push_back({head + kLoraUp, true});
    return names;
  }
  const std::string weight = module_of(parameter) + ".weight";
  const char* wrapper =
      factors_.contains(weight) ? kBaseLayer : (token_rows_.contains(weight) ? kTokenBaseLayer : "");
  const std::string name = names_.of(parameter);
  std::vector<SavedName> names = {{module_of(name) + wrapper + name.substr(name.rfind('.'))}};
  if (parameter == tied_embedding_) names.push_back({head + wrapper + ".weight"});
  return names;
}

std::vector<std::string> Adapter::accepted_names(const std::string& parameter) const {
  std::vector<std::string> names = {saved_names(parameter).front().name};
  if (own_.contains(parameter)) return names;
  std::ranges::copy(names_.copies_of(parameter), std::back_inserter(names));
  if (parameter == tied_embedding_) std::ranges::copy(names_.copies_of(kHeadName), std::back_inserter(names));
  return names;
}

// When PEFT saves the embedding layers, it saves all that its wrappers around them hold. A tied head may
// repeat the embedding and the adapter's tensors for it.
bool Adapter::is_repeated(const std::string& name) const {
  const std::string bare = without_wrappers(name), head = names_.of(kHeadName);
  if (copied_names_.contains(bare)) return true;
  if (tied_embedding_.empty()) return false;
  return bare == head || (changes_table(tied_embedding_) && name.starts_with(module_of(head) + "."));
}

AdapterConfig Adapter::config(std::string base_model, Selection selection) const {
  AdapterConfig config{lora_, std::move(base_model)};
  Json& changes = config.changes;
  std::set<std::string> modules;
  for (const auto& [full, brief] : saved_modules_)
    modules.insert(selection == Selection::Everything ? full : brief);
  changes["modules_to_save"] = modules.empty() ? Json() : Json(modules);
  // Older PEFT releases lack this key.
  if (copies_.contains(tied_embedding_)) changes["ensure_weight_tying"] = true;
  // PEFT takes "all-linear" only on its own.
  if (selection == Selection::AsGiven && std::ranges::count(lora_.targets, kAllLinear) == 0) return config;

  changes["target_modules"] = Json::array();
  if (lora_.config) {
    for (const char* key : {"exclude_modules", "layers_to_transform", "layers_pattern"})
      changes[key] = nullptr;
    for (const char* key : {"rank_pattern", "alpha_pattern"}) {
      changes[key] = lora_.config->file().get<Json>(key, Json::object());
    }
  }
  for (const Target& target : targets_) {
    changes[target.is_parameter ? "target_parameters" : "target_modules"].push_back(target.name);
    if (target.fused == 1) continue;
    changes["rank_pattern"][target.name] = lora_.rank_of(target.name, target.fused);
    changes["alpha_pattern"][target.name] = lora_.alpha_of(target.name, target.fused);
  }
  return config;
}

}  // namespace shoal::nn
