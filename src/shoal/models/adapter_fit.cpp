#include "shoal/models/adapter_fit.h"

#include <algorithm>
#include <array>

#include "shoal/models/spelling.h"

namespace shoal::models {
namespace {

std::string adapter_root(const nn::ModelConfig& config, const nn::PeftNames& saved) {
  if (std::ranges::count(kRoots, config.names.root) == 0) return config.names.root;
  for (const std::string root : kRoots) {
    if (saved.has_module(root + config.names.layers) || saved.has_module(root + config.names.embedding))
      return root;
  }
  return config.names.root;
}

// The token ids whose rows the adapter replaces in the embedding and in the head.
struct TrainableTokens {
  TrainableTokens(const nn::Lora& lora, const nn::Names& names) {
    if (!lora.config) return;
    embedding =
        lora.config->trainable_tokens(nn::module_of(names.embedding_weight()), /*is_input_embedding=*/true);
    head = lora.config->trainable_tokens(nn::kHeadModule, /*is_input_embedding=*/false);
  }

  // Otherwise a tied head takes the embedding's rows.
  bool head_has_its_own() const { return !head.empty() && head != embedding; }

  std::vector<int64_t> embedding, head;
};

}  // namespace

std::string without_adapter_prefix(const std::string& stored) {
  const std::string_view prefix = nn::kAdapterPrefix;
  return stored.starts_with(prefix) ? stored.substr(prefix.size()) : stored;
}

bool unties(const nn::TuningOptions& tuning, const nn::ModelConfig& config) {
  if (!tuning.lora) return false;
  const nn::Lora& lora = *tuning.lora;
  if (TrainableTokens(lora, config.names).head_has_its_own()) return true;
  if (lora.config && lora.config->keeps_tie()) return false;
  const nn::PeftNames names(config.model_type, tuning.saved_adapter);
  return std::ranges::any_of(
      std::array{config.names.embedding_weight(), names.of(nn::kHeadName)}, [&](const std::string& matrix) {
        const std::string module = nn::module_of(matrix);
        const auto names_it = [&](const std::string& selector) { return nn::names_module(selector, module); };
        const auto trains_it = [&](const std::string& selector) {
          return nn::enclosing_module(selector, matrix).has_value();
        };
        // The flags keep the tie of a matrix that is trained in full.
        if (!lora.config) return std::ranges::any_of(lora.targets, names_it);
        return lora.config->targets(module, /*is_linear=*/false) ||
               std::ranges::any_of(lora.modules_to_save, trains_it);
      });
}

nn::ModelConfig fitted_to_adapter(nn::ModelConfig config, const nn::TuningOptions& tuning) {
  if (!tuning.lora) return config;
  const nn::PeftNames names(config.model_type, tuning.saved_adapter);
  config.names.root = adapter_root(config, names);
  if (config.tied && unties(tuning, config)) {
    config.tied = false;
    const TrainableTokens tokens(*tuning.lora, config.names);
    if (!tokens.embedding.empty() && !tokens.head_has_its_own()) {
      tuning.lora->config->file().refuse(
          nn::kTrainableTokens,
          "the adapter also changes the tied head or embedding on its own, which is not supported; drop one "
          "of the two, or merge a saved adapter with PEFT");
    }
  }
  for (const std::string& matrix : {std::string(nn::kHeadName), config.names.embedding_weight()}) {
    const std::vector<int64_t>* shape = names.find_copy(matrix);
    if (shape != nullptr && shape->size() == 2 && (*shape)[0] > 0 && (*shape)[1] == config.embedding_size) {
      config.vocabulary_size = (*shape)[0];
    }
  }
  return config;
}

}  // namespace shoal::models
