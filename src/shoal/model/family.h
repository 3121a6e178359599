#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace shoal::model {

// An option that a config key may set. Without a key, it is always the default.
struct Switch {
  std::string_view key;
  bool by_default = false;
};

enum class Windows {
  Never,
  EveryLayer,  // If "sliding_window" is not null.
  OptIn,       // If "use_sliding_window", from layer "max_window_layers" on.
};

// How one model_type differs from the common decoder. The defaults are those of transformers' config classes.
struct Family {
  std::string_view model_type;
  Switch qkv_bias, output_bias, mlp_bias;
  bool head_norms = false;  // An RMSNorm on each query and key head, before RoPE.
  Windows windows = Windows::Never;
  std::optional<int64_t> default_key_heads;  // Else as many as query heads.
  std::optional<int64_t> default_head_size;  // Else the hidden size over the heads.
};

inline constexpr std::array kFamilies = {
    Family{.model_type = "llama",
           .qkv_bias = {"attention_bias"},
           .output_bias = {"attention_bias"},
           .mlp_bias = {"mlp_bias"}},
    Family{.model_type = "mistral", .windows = Windows::EveryLayer, .default_key_heads = 8},
    Family{.model_type = "qwen2",
           .qkv_bias = {.by_default = true},
           .windows = Windows::OptIn,
           .default_key_heads = 32},
    Family{.model_type = "qwen3",
           .qkv_bias = {"attention_bias"},
           .output_bias = {"attention_bias"},
           .head_norms = true,
           .windows = Windows::OptIn,
           .default_key_heads = 32,
           .default_head_size = 128},
};

}  // namespace shoal::model
