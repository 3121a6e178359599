#include "shoal/models/family_experts.h"

#include <algorithm>

#include "shoal/models/family.h"

namespace shoal::models::families {
namespace {

// Every expert is built before any weight is read, so an absurd count would exhaust the memory.
constexpr int64_t kMaxExpertsInAll = 1 << 18;

void check_groups(const nn::Fields& config, int64_t experts, const nn::RouterSpec& router) {
  if (experts % router.groups != 0 || (router.groups > 1 && experts < 2 * router.groups)) {
    config.refuse("n_group", concat("the ", experts, " experts must form equal groups of two or more"));
  }
  if (router.top_groups > router.groups) {
    config.refuse("topk_group", concat("the model has ", router.groups, " groups"));
  }
  const int64_t candidates = experts / router.groups * router.top_groups;
  if (router.top_k > candidates) {
    config.refuse("num_experts_per_tok", concat("a token has ", candidates, " experts to choose from"));
  }
}

// The forms in which files may hold the experts, beginning with the family's own.
std::vector<nn::ExpertNames> stored_forms(const nn::ExpertNames& own) {
  const nn::MlpNames stacks{{"gate_up_proj"}, "down_proj"};
  return {own,
          {own.router, own.module, stacks, true},
          {own.router, own.module, nn::MlpNames(), false},
          // Mixtral and Granite, as transformers 5 holds them in memory.
          {"mlp.gate", "mlp.experts.", stacks, true},
          {"block_sparse_moe.router", "block_sparse_moe.experts.", stacks, true}};
}

}  // namespace

ExpertLayers qwen_expert_layers(const nn::Fields& config) {
  return [step = config.size("decoder_sparse_step", 1),
          dense = config.get<std::vector<int64_t>>("mlp_only_layers", {})](int64_t layer) {
    return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  };
}

void place_experts(const nn::Fields& config, const std::string& size_key, nn::MoeSpec moe,
                   nn::ModelConfig& model, const ExpertLayers& has_experts) {
  const char* count_key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  if (config.get<int64_t>(count_key) == 0) return;
  moe.experts.count = config.size(count_key);
  moe.experts.intermediate_size = config.size(size_key);
  moe.router.top_k = config.size("num_experts_per_tok");
  if (!moe.experts.activation.is_clamped()) moe.experts.activation = read_activation(config);
  if (moe.shared) {
    nn::MlpSpec& mlp = moe.shared->mlp;
    mlp.activation = read_activation(config);
    if (mlp.intermediate_size == 0) mlp.intermediate_size = config.size("shared_expert_intermediate_size");
  }
  check_groups(config, moe.experts.count, moe.router);
  if (moe.experts.count * std::ssize(model.layers) > kMaxExpertsInAll) {
    config.refuse(count_key, concat("all layers together may have at most ", kMaxExpertsInAll, " experts"));
  }
  model.routing = {moe.router.top_k, moe.router.renormalize};
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    if (!has_experts || has_experts(i)) model.layers[i].feed_forward().module = moe;
  }
}

void read_experts(const nn::Fields& config, const std::string& size_key, const nn::MoeSpec& moe,
                  nn::ModelConfig& model, const ExpertLayers& has_experts) {
  place_experts(config, size_key, moe, model, has_experts);
  if (config.get("output_router_logits", false) && model.find<nn::MoeSpec>() != nullptr) {
    model.router_loss_weight = config.get("router_aux_loss_coef", 0.001);
  }
}

void read_deepseek_experts(nn::Fields& config, nn::ModelConfig& model) {
  // transformers ignores these keys of DeepSeek's own code, so it would compute another model than was meant.
  for (const auto& [key, only] : {std::pair<const char*, Json>{"scoring_func", "sigmoid"},
                                  {"topk_method", "noaux_tc"},
                                  {"moe_layer_freq", 1}}) {
    if (config.get(key, only) != only) config.refuse(key, concat("only ", only.dump(), " is supported"));
  }
  config.rename({{"num_experts", "n_routed_experts"}, {"num_local_experts", "n_routed_experts"}});
  nn::MoeSpec moe{
      .router = {.scoring = nn::RouterSpec::Scoring::Sigmoid,
                 .renormalize = !config.is_null("norm_topk_prob") && config.get("norm_topk_prob", true),
                 .groups = config.size("n_group", 8),
                 .top_groups = config.size("topk_group", 4),
                 .scale = config.get("routed_scaling_factor", 2.5)}};
  if (config.get<int64_t>("n_shared_experts", 1) != 0) {
    const int64_t width = config.size("n_shared_experts", 1) * config.size("moe_intermediate_size");
    moe.shared = {.mlp = {.prefix = "mlp.shared_experts.", .intermediate_size = width}};
  }
  const auto first = config.get<int64_t>("first_k_dense_replace", 3);
  place_experts(config, "moe_intermediate_size", moe, model, [&](int64_t layer) { return layer >= first; });
}

void follow_stored_experts(const std::function<bool(const std::string& tensor)>& is_stored,
                           nn::ModelConfig& model) {
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    auto* moe = model.layers[i].find<nn::MoeSpec>();
    if (moe == nullptr || moe->experts.interleaved) continue;  // gpt-oss has no other form.
    const std::string layer = model.names.layer(i) + ".";
    const std::vector<nn::ExpertNames> forms = stored_forms(moe->names);
    const auto found = std::ranges::find_if(forms, [&](const nn::ExpertNames& names) {
      const std::string& first = names.each.up[0];
      return is_stored(layer + names.module + (names.stacked ? first : concat("0.", first, ".weight")));
    });
    if (found != forms.end()) moe->names = *found;
  }
}

}  // namespace shoal::models::families
