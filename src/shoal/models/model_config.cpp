#include "shoal/models/model_config.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "shoal/core/strings.h"
#include "shoal/models/family.h"

namespace shoal::models {
namespace {

const Family& find_family(const nn::Fields& file) {
  const auto model_type = file.get<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  file.refuse("model_type", "the supported families are " + join(known));
}

ops::Activation read_activation(const nn::Fields& file, const Family& family) {
  using enum ops::Activation;
  const std::map<std::string, ops::Activation> known = {{"silu", Silu},
                                                        {"swish", Silu},
                                                        {"gelu", Gelu},
                                                        {"gelu_new", GeluTanh},
                                                        {"gelu_pytorch_tanh", GeluTanh},
                                                        {"relu", Relu}};
  const auto found = known.find(file.get(family.keys.activation, family.defaults.activation));
  if (family.structure.gated_mlp && (found == known.end() || found->second != Silu)) {
    file.refuse(family.keys.activation, "only silu is supported in this family");
  }
  if (found == known.end()) {
    file.refuse(family.keys.activation, "only silu, gelu, gelu_new and relu are supported");
  }
  return found->second;
}

nn::Fields read_supported(const fs::path& folder) {
  require(fs::exists(folder / "config.json"), folder,
          " has no config.json; name a Hugging Face model folder");
  nn::Fields file(folder / "config.json");
  read_activation(file, find_family(file));
  if (file.has("quantization_config")) {
    const Json method = file.get<Json>("quantization_config");
    const bool is_named = method.is_object() && method.value("quant_method", Json()).is_string();
    reject(folder / "config.json", " has a \"quantization_config\", and weights quantized",
           is_named ? " with " + method.at("quant_method").dump() : "",
           " cannot be read; name the original model, to which generating can apply --quantize int8 or int4");
  }
  for (const std::string& name : file.get<std::vector<std::string>>("architectures", {})) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel")) {
      file.refuse("architectures", "only causal language models are supported");
    }
  }
  // transformers heeds these in every family.
  if (!file.get("is_causal", true)) file.refuse("is_causal", "only causal attention is supported");
  if (file.has("attention_chunk_size"))
    file.refuse("attention_chunk_size", "chunked attention is not supported");
  if (!file.get<Json>("per_layer_config", nullptr).empty()) {
    file.refuse("per_layer_config", "settings that differ by layer are not supported");
  }
  return file;
}

// For the few keys whose null turns the default off.
bool is_null(const nn::Fields& file, const std::string& key) {
  return file.json().contains(key) && !file.has(key);
}

bool is_on(const nn::Fields& file, const Switch& option) {
  return option.key.empty() ? option.by_default : file.get(option.key, option.by_default);
}

// Each layer and expert is described before any weight is read, so absurd counts would fill the memory.
constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxExpertsInAll = 1 << 18;

int64_t count_layers(const nn::Fields& file, const std::string& key) {
  if (file.size(key) > kMaxLayers)
    file.refuse(key, concat("a model may have at most ", kMaxLayers, " layers"));
  return file.size(key);
}

bool slides_by_default(const nn::Fields& file, Windows windows, int64_t layer) {
  const auto boundary = file.get<int64_t>("max_window_layers", 28);
  if (windows == Windows::OptInLaterLayers) return layer >= boundary;
  return windows != Windows::OptInEvenLayers || (layer % 2 == 0 && layer < boundary);
}

void read_windows(const nn::Fields& file, const Family& family, std::vector<nn::LayerConfig>& layers) {
  const auto types = file.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != layers.size()) {
    file.refuse("layer_types", concat("the model has ", layers.size(), " layers"));
  }
  const bool has_size =
      file.has("sliding_window") || (family.defaults.window && !is_null(file, "sliding_window"));
  const bool enabled = family.windows != Windows::Never && has_size &&
                       (family.windows == Windows::EveryLayer || file.get("use_sliding_window", false));
  for (int64_t i = 0; i < std::ssize(layers); ++i) {
    const bool sliding =
        types ? (*types)[i] == "sliding_attention" : slides_by_default(file, family.windows, i);
    if (types && !sliding && (*types)[i] != "full_attention") {
      file.refuse("layer_types", "only full_attention and sliding_attention are supported");
    }
    if (enabled && !sliding && !family.windows_by_layer) {
      file.refuse("layer_types", "transformers gives every layer of this family the window; remove the key");
    }
    if (enabled && sliding) layers[i].window = file.size("sliding_window", family.defaults.window);
  }
}

void read_experts(const nn::Fields& file, const Family& family, nn::ModelConfig& config) {
  const char* count_key = file.has("num_experts") ? "num_experts" : "num_local_experts";
  if (family.keys.expert_size.empty() || file.get<int64_t>(count_key) == 0) return;
  config.experts = {.count = file.size(count_key),
                    .per_token = file.size("num_experts_per_tok"),
                    .size = file.size(family.keys.expert_size),
                    .shared_size = family.shared_expert ? file.size("shared_expert_intermediate_size") : 0,
                    .renormalize = is_on(file, family.renormalize_routing),
                    .balance_weight = file.get("output_router_logits", false)
                                          ? file.get("router_aux_loss_coef", 0.001)
                                          : 0};
  if (config.experts.per_token > config.experts.count) {
    file.refuse("num_experts_per_tok", concat("the model has ", config.experts.count, " experts"));
  }
  if (config.experts.count * std::ssize(config.layers) > kMaxExpertsInAll) {
    file.refuse(count_key, concat("all layers together may have at most ", kMaxExpertsInAll, " experts"));
  }
  const auto dense = file.get<std::vector<int64_t>>("mlp_only_layers", {});
  for (int64_t i = 0; i < std::ssize(config.layers); ++i) {
    config.layers[i].sparse =
        (i + 1) % file.size("decoder_sparse_step", 1) == 0 && std::ranges::count(dense, i) == 0;
  }
}

std::optional<int64_t> read_padding_id(const nn::Fields& file, const Family& family,
                                       int64_t vocabulary_size) {
  if (family.trains_padding || is_null(file, "pad_token_id")) return std::nullopt;
  const auto id = file.has("pad_token_id") ? file.find<int64_t>("pad_token_id") : family.defaults.padding_id;
  return id && *id < 0 ? *id + vocabulary_size : id;
}

nn::NoiseConfig read_dropout(const nn::Fields& file, const Family& family) {
  const double residual = file.probability(family.keys.residual_dropout, family.defaults.residual_dropout);
  return {
      .embedding = file.probability(family.keys.embedding_dropout, family.defaults.embedding_dropout),
      .attention_weights = file.probability(family.keys.attention_dropout, family.defaults.attention_dropout),
      .attention_output = residual,
      .mlp_output = residual};
}

nn::ModelConfig read_common(const nn::Fields& file, const Family& family) {
  const Keys& keys = family.keys;
  const Defaults& defaults = family.defaults;
  const int64_t vocabulary_size = file.size("vocab_size");
  const int64_t hidden_size = file.size(keys.hidden_size);
  const int64_t num_heads = file.size(keys.num_heads);
  const int64_t head_dim = file.size("head_dim", defaults.head_dim.value_or(hidden_size / num_heads));
  require(head_dim > 0, file.source(), ": \"", keys.num_heads, "\" exceeds \"", keys.hidden_size, "\"");
  const nn::LayerConfig layer{.attention_scale = static_cast<float>(1 / std::sqrt(head_dim))};
  return {.json = file.json(),
          .model_type = family.model_type,
          .names = family.names,
          .structure = family.structure,
          .vocabulary_size = vocabulary_size,
          .max_positions = file.size(keys.max_positions, defaults.max_positions),
          .hidden_size = hidden_size,
          .embedding_size = hidden_size,
          .mlp_size = file.size(keys.mlp_size,
                                family.structure.gated_mlp ? std::nullopt : std::optional(4 * hidden_size)),
          .num_heads = num_heads,
          .num_kv_heads = file.size(keys.num_kv_heads, is_null(file, keys.num_kv_heads)
                                                           ? num_heads
                                                           : defaults.num_kv_heads.value_or(num_heads)),
          .head_dim = head_dim,
          .layers = std::vector(count_layers(file, keys.layers), layer),
          .activation = read_activation(file, family),
          .qkv_bias = is_on(file, family.qkv_bias),
          .output_bias = is_on(file, family.output_bias),
          .mlp_bias = is_on(file, family.mlp_bias),
          .head_norms = is_on(file, family.head_norms),
          .tied = file.get("tie_word_embeddings", defaults.tied),
          .norm_epsilon = file.get(keys.norm_epsilon, defaults.norm_epsilon),
          .padding_id = read_padding_id(file, family, vocabulary_size),
          .initializer_range = file.get(keys.initializer_range, 0.02),
          .noise = read_dropout(file, family)};
}

}  // namespace

void check_supported(const fs::path& folder) { read_supported(folder); }

nn::ModelConfig read_model_config(const fs::path& folder) {
  const nn::Fields file = read_supported(folder);
  const Family& family = find_family(file);
  nn::ModelConfig config = read_common(file, family);
  read_windows(file, family, config.layers);
  read_experts(file, family, config);
  if (family.refine != nullptr) family.refine(file, config);
  require(config.num_heads % config.num_kv_heads == 0, file.source(), ": \"", family.keys.num_kv_heads,
          "\" (", config.num_kv_heads, ") must divide \"", family.keys.num_heads, "\" (", config.num_heads,
          ")");
  if (config.structure.positions == nn::Positions::Rotary) {
    config.rope.emplace(file, config.head_dim, config.max_positions, family.rope);
  }
  return config;
}

void write_model_config(const nn::ModelConfig& model, const fs::path& folder, DType dtype) {
  Json config = model.json;
  const char* name = dtype == DType::Fp32 ? "float32" : (dtype == DType::Fp16 ? "float16" : "bfloat16");
  if (config.contains("torch_dtype")) config["torch_dtype"] = name;
  config["dtype"] = name;
  config["tie_word_embeddings"] = model.tied;
  config["vocab_size"] = model.vocabulary_size;
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
}

}  // namespace shoal::models
