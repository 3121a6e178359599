#include "shoal/model/model_config.h"

#include "shoal/base/log.h"
#include "shoal/base/strings.h"
#include "shoal/model/family.h"

namespace shoal::model {
namespace {

const Family& find_family(const Fields& config) {
  const auto model_type = config.get<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  config.refuse("model_type", "the supported families are " + join(known));
}

void refuse_missing_features(const Fields& config) {
  if (config.has("quantization_config")) {
    config.refuse("quantization_config", "quantized models are not supported; use the unquantized model");
  }
  const auto activation = config.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.refuse("hidden_act", "only silu is supported");
  for (const std::string& name : config.get<std::vector<std::string>>("architectures", {})) {
    if (!name.ends_with("ForCausalLM")) {
      config.refuse("architectures", "only causal language models are supported");
    }
  }
}

std::vector<std::optional<int64_t>> read_windows(const Fields& config, const Family& family) {
  const int64_t layers = config.size("num_hidden_layers");
  std::vector<std::optional<int64_t>> windows(layers);
  const bool opt_in = family.windows == Windows::OptIn;
  // Here alone, null is not the same as absent: it turns windows off.
  const bool turned_off = config.json().contains("sliding_window") && !config.has("sliding_window");
  const bool enabled =
      family.windows != Windows::Never && !turned_off && (!opt_in || config.get("use_sliding_window", false));
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && std::ssize(*types) != layers) {
    config.refuse("layer_types", concat("the model has ", layers, " layers"));
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    bool sliding = !opt_in || layer >= config.get<int64_t>("max_window_layers", 28);
    if (types) {
      sliding = (*types)[layer] == "sliding_attention";
      if (!sliding && (*types)[layer] != "full_attention") {
        config.refuse("layer_types", "only full_attention and sliding_attention are supported");
      }
    }
    if (enabled && sliding) windows[layer] = config.size("sliding_window", 4096);
  }
  return windows;
}

std::optional<int64_t> read_padding_id(const Fields& config, int64_t vocabulary_size) {
  const auto id = config.find<int64_t>("pad_token_id");
  return id && *id < 0 ? *id + vocabulary_size : id;
}

Fields read_supported(const fs::path& folder) {
  require(fs::exists(folder / "config.json"), folder,
          " has no config.json; name a Hugging Face model folder");
  Fields config(folder / "config.json");
  find_family(config);
  refuse_missing_features(config);
  return config;
}

}  // namespace

void check_supported(const fs::path& folder) { read_supported(folder); }

ModelConfig read_model_config(const fs::path& folder) {
  const Fields config = read_supported(folder);
  const Family& family = find_family(config);
  if (config.get("attention_dropout", 0.0) != 0) {
    log_warning(config.source(), ": \"attention_dropout\" is not applied");
  }

  const int64_t vocabulary_size = config.size("vocab_size");
  const int64_t hidden_size = config.size("hidden_size");
  const int64_t query_heads = config.size("num_attention_heads");
  const char* key_heads_key = "num_key_value_heads";
  const int64_t key_heads = config.size(key_heads_key, config.json().contains(key_heads_key)
                                                           ? query_heads
                                                           : family.default_key_heads.value_or(query_heads));
  const int64_t head_size =
      config.size("head_dim", family.default_head_size.value_or(hidden_size / query_heads));
  require(query_heads % key_heads == 0, config.source(), ": \"", key_heads_key, "\" (", key_heads,
          ") must divide \"num_attention_heads\" (", query_heads, ")");
  require(head_size > 0 && head_size % 2 == 0, config.source(), ": the head size is ", head_size,
          ", but RoPE needs an even one; set \"head_dim\"");

  const auto is_on = [&](const Switch& option) {
    return option.key.empty() ? option.by_default : config.get(std::string(option.key), option.by_default);
  };
  return {.json = config.json(),
          .model_type = std::string(family.model_type),
          .vocabulary_size = vocabulary_size,
          .hidden_size = hidden_size,
          .mlp_size = config.size("intermediate_size"),
          .query_heads = query_heads,
          .key_heads = key_heads,
          .head_size = head_size,
          .windows = read_windows(config, family),
          .qkv_bias = is_on(family.qkv_bias),
          .output_bias = is_on(family.output_bias),
          .mlp_bias = is_on(family.mlp_bias),
          .head_norms = family.head_norms,
          .tied = config.get("tie_word_embeddings", false),
          .norm_epsilon = config.get("rms_norm_eps", 1e-6F),
          .padding_id = read_padding_id(config, vocabulary_size),
          .initializer_range = config.get("initializer_range", 0.02),
          .rope = Rope(config, head_size)};
}

}  // namespace shoal::model
