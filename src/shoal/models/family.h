#pragma once

#include <optional>
#include <span>
#include <string>

#include "shoal/nn/model_config.h"

namespace shoal::models {

// An option that a config key may set. Without a key, it is always the default.
struct Switch {
  std::string key;
  bool by_default = false;
};

enum class Windows {
  Never,
  EveryLayer,        // If there is a "sliding_window".
  OptIn,             // The same, and only if "use_sliding_window"...
  OptInLaterLayers,  // ...from layer "max_window_layers" on.
  OptInEvenLayers,   // ...in every other layer before that one.
};

// A family's spelling of config.json.
struct Keys {
  std::string hidden_size = "hidden_size";
  std::string layers = "num_hidden_layers";
  std::string num_heads = "num_attention_heads";
  std::string num_kv_heads = "num_key_value_heads";
  std::string mlp_size = "intermediate_size";
  std::string expert_size;  // Empty in a family without experts.
  std::string max_positions = "max_position_embeddings";
  std::string activation = "hidden_act";
  std::string norm_epsilon = "rms_norm_eps";
  std::string initializer_range = "initializer_range";
  std::string attention_dropout = "attention_dropout";
  std::string embedding_dropout;  // These two are empty in a family without them.
  std::string residual_dropout;
};

// For keys that the file lacks: those of transformers' config classes.
struct Defaults {
  std::optional<int64_t> num_kv_heads;  // Else as many as query heads.
  std::optional<int64_t> head_dim;      // Else the hidden size over the heads.
  int64_t max_positions = 2048;
  std::optional<int64_t> window;
  std::string activation = "silu";
  float norm_epsilon = 1e-6F;
  bool tied = false;
  std::optional<int64_t> padding_id;
  double attention_dropout = 0, embedding_dropout = 0, residual_dropout = 0;
};

// How one model_type differs from the common decoder, which is Llama's.
struct Family {
  std::string model_type;
  nn::Names names;
  Keys keys;
  Defaults defaults;
  nn::Structure structure;
  nn::RopeTraits rope;
  Windows windows = Windows::Never;
  bool windows_by_layer = false;  // Whether transformers heeds "layer_types" in this family.
  Switch qkv_bias, output_bias, mlp_bias, head_norms;
  Switch renormalize_routing = {.by_default = true};
  bool shared_expert = false;
  bool trains_padding = false;  // The padding token's embedding gets a gradient like any other.

  // Reads the keys that this family alone has.
  void (*refine)(const nn::Fields& file, nn::ModelConfig& config) = nullptr;
};

std::span<const Family> families();

}  // namespace shoal::models
