#include <charconv>

#include "shoal/models/family_experts.h"
#include "shoal/models/family_gemma.h"
#include "shoal/nn/per_layer_input.h"

namespace shoal::models::families {
namespace {

// The head sizes of one layer.
struct Gemma4Heads {
  int64_t head_dim, num_kv_heads;
  bool operator==(const Gemma4Heads&) const = default;
};

// Newer files list the layers whose heads differ from the usual ones in "per_layer_config". Older ones give
// the full layers' heads in two keys of their own.
std::vector<Gemma4Heads> read_gemma4_heads(const nn::Fields& config, const std::vector<bool>& sliding) {
  const Gemma4Heads usual{config.size("head_dim"), config.size("num_key_value_heads")};
  std::vector heads(sliding.size(), usual);
  if (config.is_null("per_layer_config")) return heads;
  if (!config.has("per_layer_config")) {
    Gemma4Heads full{config.size("global_head_dim", 512), usual.num_kv_heads};
    if (config.get("attention_k_eq_v", false)) {
      full.num_kv_heads = config.size("num_global_key_value_heads", usual.num_kv_heads);
    }
    for (size_t layer = 0; layer < heads.size(); ++layer) heads[layer] = sliding[layer] ? usual : full;
    return heads;
  }
  for (const auto& [index, changes] : config.get<std::map<std::string, Json>>("per_layer_config")) {
    size_t layer = 0;
    const auto [end, error] = std::from_chars(index.data(), index.data() + index.size(), layer);
    if (error != std::errc() || end != index.data() + index.size() || layer >= heads.size()) {
      config.refuse("per_layer_config",
                    concat("its keys must be indices of the model's ", heads.size(), " layers"));
    }
    const nn::Fields own(changes, concat(config.source(), ", layer ", layer, " of \"per_layer_config\""));
    for (const auto& change : changes.items()) {
      if (change.key() != "head_dim" && change.key() != "num_key_value_heads") {
        own.refuse(change.key(), "only head_dim and num_key_value_heads may differ between layers");
      }
    }
    heads[layer] = {own.size("head_dim", usual.head_dim),
                    own.size("num_key_value_heads", usual.num_kv_heads)};
  }
  return heads;
}

// Gives the layers of one type their heads, their RoPE and their window.
void read_gemma4_layer_type(const nn::Fields& config, const std::vector<bool>& sliding,
                            const std::vector<Gemma4Heads>& heads, bool slides, nn::ModelConfig& model) {
  const size_t first = std::ranges::find(sliding, slides) - sliding.begin();
  if (first == sliding.size()) return;
  const char* type = slides ? "sliding_attention" : "full_attention";
  nn::AttentionSpec attention = *model.layers[first].find<nn::AttentionSpec>();
  attention.head_dim = heads[first].head_dim;
  attention.num_kv_heads = heads[first].num_kv_heads;
  if (attention.num_heads % attention.num_kv_heads != 0) {
    config.refuse(config.has("per_layer_config") ? "per_layer_config" : "num_global_key_value_heads",
                  concat("a layer's key heads must divide its ", attention.num_heads, " query heads"));
  }
  attention.rope = read_rope(config, attention.head_dim, {.theta = slides ? 1e4 : 1e6}, type);
  if (slides) attention.window = config.size("sliding_window");
  attention.values_from_keys = !slides && config.get("attention_k_eq_v", false);
  for (size_t layer = first; layer < sliding.size(); ++layer) {
    if (sliding[layer] != slides) continue;
    if (heads[layer] != heads[first]) {
      config.refuse("per_layer_config", concat("all ", type, " layers must have the same heads"));
    }
    model.layers[layer].mixer().module = attention;
  }
}

// The routed experts run beside the MLP, and each of the two has its own norms.
void read_gemma4_experts(nn::Fields& config, const nn::NormSpec& norm, nn::ModelConfig& model) {
  config.rename({{"num_experts_per_tok", "top_k_experts"}});
  if (config.get<int64_t>("num_experts") == 0) config.refuse("num_experts", "\"enable_moe_block\" is true");
  const nn::MoeSpec moe{
      .names = {"router.proj", "experts.", {{"gate_up_proj"}, "down_proj"}, true},
      .router = {.scales = {{"router.scale", norm.epsilon, "router.per_expert_scale"}}},
      .norms = {norm.named("pre_feedforward_layernorm_2"), norm.named("post_feedforward_layernorm_2")},
      .shared = {
          {.mlp = *model.find<nn::MlpSpec>(),
           .norms = {norm.named("pre_feedforward_layernorm"), norm.named("post_feedforward_layernorm_1")}}}};
  place_experts(config, "moe_intermediate_size", moe, model);
  for (nn::LayerSpec& layer : model.layers) layer.feed_forward().input_norm.reset();
}

// Each of the last layers reads the keys and values of the last earlier layer of its type that has its own.
void read_gemma4_sharing(const nn::Fields& config, const std::vector<bool>& sliding, nn::ModelConfig& model) {
  const int64_t count = std::ssize(model.layers);
  const auto sharing = config.get<int64_t>("num_kv_shared_layers", 0);
  if (sharing < 0 || sharing >= count) {
    config.refuse("num_kv_shared_layers", concat("it must be between 0 and ", count - 1));
  }
  for (int64_t i = count - sharing; i < count; ++i) {
    int64_t source = count - sharing - 1;
    while (source >= 0 && sliding[source] != sliding[i]) --source;
    if (source < 0) {
      config.refuse("num_kv_shared_layers",
                    concat("then no layer of the same type as layer ", i, " has keys and values of its own"));
    }
    model.layers[source].find<nn::AttentionSpec>()->shares_kv = true;
    nn::LayerSpec& layer = model.layers[i];
    layer.find<nn::AttentionSpec>()->kv_layer = source;
    // The published files have these tensors although nothing reads them.
    model.storage.copied.push_back(concat("*.layers.", i, ".self_attn.[kv]_*"));
    if (config.get("use_double_wide_mlp", false)) {
      auto* moe = layer.find<nn::MoeSpec>();
      (moe == nullptr ? *layer.find<nn::MlpSpec>() : moe->shared->mlp).intermediate_size *= 2;
    }
  }
}

void read_gemma4_per_layer_inputs(const nn::Fields& config, const nn::NormSpec& norm,
                                  nn::ModelConfig& model) {
  if (config.get<int64_t>("hidden_size_per_layer_input") == 0) return;
  const int64_t width = config.size("hidden_size_per_layer_input");
  model.per_layer_embedding = {config.size("vocab_size_per_layer_input", 262144), width, norm};
  for (nn::LayerSpec& layer : model.layers) {
    layer.sublayers.push_back({.module = nn::PerLayerInputSpec{width, read_activation(config)},
                               .output_norm = norm.named("post_per_layer_input_norm")});
  }
}

}  // namespace

nn::ModelConfig gemma4_text(nn::Fields& config) {
  const Json proportional = {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}};
  config.set_defaults({{"vocab_size", 262144},
                       {"rope_parameters", {{"full_attention", proportional}}},
                       {"num_hidden_layers", 30},
                       {"sliding_window", 512},
                       {"hidden_size_per_layer_input", 256}});
  set_gemma_defaults(config);
  if (config.get<std::string>("use_bidirectional_attention", "vision") != "vision") {
    config.refuse("use_bidirectional_attention", "only causal attention is supported");
  }
  const nn::NormSpec norm = read_rms_norm(config);
  nn::AttentionSpec attention = read_attention(config);
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  attention.scale = 1;
  attention.query_norm = norm.named("q_norm");
  attention.key_norm = norm.named("k_norm");
  attention.value_norm = norm;
  attention.value_norm->has_weight = false;

  nn::ModelConfig model = read_gemma_model(config, norm, attention, {});
  for (nn::LayerSpec& layer : model.layers) layer.scale_buffer = "layer_scalar";
  std::vector<bool> sliding = read_layer_types(config, [](int64_t layer) { return (layer + 1) % 6 != 0; });
  sliding.back() = false;  // As in transformers, whatever "layer_types" says.
  const std::vector<Gemma4Heads> heads = read_gemma4_heads(config, sliding);
  for (const bool slides : {true, false}) read_gemma4_layer_type(config, sliding, heads, slides, model);
  if (config.get("enable_moe_block", false)) read_gemma4_experts(config, norm, model);
  read_gemma4_sharing(config, sliding, model);
  read_gemma4_per_layer_inputs(config, norm, model);
  return model;
}

}  // namespace shoal::models::families
