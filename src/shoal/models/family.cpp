#include "shoal/models/family.h"

namespace shoal::models {
namespace {

void refine_granite(const nn::Fields& file, nn::ModelConfig& config) {
  config.embedding_scale = file.get("embedding_multiplier", 1.0);
  config.residual_scale = file.get("residual_multiplier", 1.0);
  if (file.get("logits_scaling", 1.0) == 0) file.refuse("logits_scaling", "the logits are divided by it");
  config.logit_scale = 1 / file.get("logits_scaling", 1.0);
  for (nn::LayerConfig& layer : config.layers) layer.attention_scale = file.get("attention_multiplier", 1.0F);
}

void refine_mixtral(const nn::Fields& file, nn::ModelConfig& config) {
  config.noise.router_jitter = file.probability("router_jitter_noise", 0);
}

void refine_gpt2(const nn::Fields& file, nn::ModelConfig& config) {
  // transformers lets the usual names override GPT-2's own.
  for (const auto& [usual, own] : {std::pair{"hidden_size", "n_embd"},
                                   {"num_attention_heads", "n_head"},
                                   {"num_hidden_layers", "n_layer"},
                                   {"max_position_embeddings", "n_positions"}}) {
    if (file.has(usual) && file.has(own) && file.size(usual) != file.size(own)) {
      file.refuse(usual, concat("\"", own, "\" is ", file.size(own), "; remove one of them"));
    }
  }
  if (file.get("add_cross_attention", false)) {
    file.refuse("add_cross_attention", "only decoders are supported");
  }
  for (size_t i = 0; i < config.layers.size(); ++i) {
    float& scale = config.layers[i].attention_scale;
    if (!file.get("scale_attn_weights", true)) scale = 1;
    if (file.get("scale_attn_by_inverse_layer_idx", false)) scale /= static_cast<float>(i + 1);
  }
}

void refine_opt(const nn::Fields& file, nn::ModelConfig& config) {
  if (!file.get("layer_norm_elementwise_affine", true)) {
    file.refuse("layer_norm_elementwise_affine", "norms without weights are not supported");
  }
  const bool norm_before = file.get("do_layer_norm_before", true);
  if (!norm_before) config.structure.wiring = nn::Wiring::NormAfter;
  config.structure.final_norm = norm_before && !file.get("_remove_final_layer_norm", false);
  config.embedding_size = file.size("word_embed_proj_dim", config.hidden_size);
  config.noise.layer_drop = file.probability("layerdrop", 0);
}

void refine_falcon(const nn::Fields& file, nn::ModelConfig& config) {
  const bool grouped = file.get("new_decoder_architecture", false);
  if (!grouped) config.num_kv_heads = file.get("multi_query", true) ? 1 : config.num_heads;
  if (file.get("alibi", false)) config.structure.positions = nn::Positions::Alibi;
  if (!file.get("parallel_attn", true)) {
    if (grouped) file.refuse("parallel_attn", "\"new_decoder_architecture\" needs it");
    config.noise.attention_output = config.noise.attention_weights;
    return;
  }
  config.noise.outputs_share_mask = true;
  const bool own_norms = grouped && file.size("num_ln_in_parallel_attn", 2) == 2;
  config.structure.wiring = own_norms ? nn::Wiring::Parallel : nn::Wiring::ParallelSharedNorm;
  if (!own_norms) return;
  config.names.attention_norm = "ln_attn";
  config.names.mlp_norm = "ln_mlp";
}

std::vector<Family> make_families() {
  const Switch always = {.by_default = true};
  return {
      {.model_type = "llama",
       .qkv_bias = {"attention_bias"},
       .output_bias = {"attention_bias"},
       .mlp_bias = {"mlp_bias"}},
      {.model_type = "mistral",
       .defaults = {.num_kv_heads = 8, .max_positions = 131072, .window = 4096},
       .windows = Windows::EveryLayer,
       .windows_by_layer = true},
      // What transformers calls a Mistral with "layer_types", and writes when it saves one.
      {.model_type = "ministral",
       .defaults = {.num_kv_heads = 8, .max_positions = 131072, .window = 4096},
       .windows = Windows::EveryLayer,
       .windows_by_layer = true},
      {.model_type = "mixtral",
       .names = {.experts = {"block_sparse_moe.gate", "block_sparse_moe.experts.", {{"w1", "w3"}, "w2"}}},
       .keys = {.expert_size = "intermediate_size"},
       .defaults = {.num_kv_heads = 8, .max_positions = 131072, .norm_epsilon = 1e-5F},
       .rope = {.theta = 1e6},
       .windows = Windows::EveryLayer,
       .refine = refine_mixtral},
      {.model_type = "qwen2",
       .defaults = {.num_kv_heads = 32, .max_positions = 32768, .window = 4096},
       .windows = Windows::OptInLaterLayers,
       .windows_by_layer = true,
       .qkv_bias = always},
      {.model_type = "qwen2_moe",
       .keys = {.expert_size = "moe_intermediate_size"},
       .defaults = {.num_kv_heads = 16, .max_positions = 32768, .window = 4096},
       .windows = Windows::OptInEvenLayers,
       .windows_by_layer = true,
       .qkv_bias = {"qkv_bias", true},
       .renormalize_routing = {"norm_topk_prob"},
       .shared_expert = true},
      {.model_type = "qwen3",
       .defaults = {.num_kv_heads = 32, .head_dim = 128, .max_positions = 32768, .window = 4096},
       .windows = Windows::OptInLaterLayers,
       .windows_by_layer = true,
       .qkv_bias = {"attention_bias"},
       .output_bias = {"attention_bias"},
       .head_norms = always},
      {.model_type = "qwen3_moe",
       .keys = {.expert_size = "moe_intermediate_size"},
       .defaults = {.num_kv_heads = 4, .max_positions = 32768, .window = 4096},
       .windows = Windows::OptIn,
       .qkv_bias = {"attention_bias"},
       .output_bias = {"attention_bias"},
       .head_norms = always,
       .renormalize_routing = {"norm_topk_prob"}},
      {.model_type = "granite",
       .qkv_bias = {"attention_bias"},
       .output_bias = {"attention_bias"},
       .mlp_bias = {"mlp_bias"},
       .refine = refine_granite},
      {.model_type = "granitemoe",
       .names = {.experts = {.router = "block_sparse_moe.router.layer",
                             .module = "block_sparse_moe.",
                             .each = {{"input_linear.weight"}, "output_linear.weight"},
                             .stacked = true}},
       .keys = {.expert_size = "intermediate_size"},
       .qkv_bias = {"attention_bias"},
       .output_bias = {"attention_bias"},
       .refine = refine_granite},
      {.model_type = "phi3",
       .names = {.queries_keys_values = {"qkv_proj"}, .mlp = {.up = {"gate_up_proj"}}},
       .keys = {.residual_dropout = "resid_pdrop"},  // transformers never applies its "embd_pdrop".
       .defaults = {.max_positions = 4096, .norm_epsilon = 1e-5F, .padding_id = 32000},
       .rope = {.rotated_share = 1, .old_longrope_names = true},
       .windows = Windows::EveryLayer},
      {.model_type = "phi",
       .names = {.final_norm = "final_layernorm",
                 .attention_output = "dense",
                 .query_norm = "q_layernorm",
                 .key_norm = "k_layernorm",
                 .mlp = {{"fc1"}, "fc2"}},
       .keys = {.norm_epsilon = "layer_norm_eps",
                .embedding_dropout = "embd_pdrop",
                .residual_dropout = "resid_pdrop"},
       .defaults = {.activation = "gelu_new", .norm_epsilon = 1e-5F},
       .structure = {.wiring = nn::Wiring::ParallelSharedNorm,
                     .layer_norms = true,
                     .gated_mlp = false,
                     .head_bias = true},
       .rope = {.rotated_share = 0.5},
       .qkv_bias = always,
       .output_bias = always,
       .mlp_bias = always,
       .head_norms = {"qk_layernorm"}},
      {.model_type = "starcoder2",
       .names = {.mlp = {{"c_fc"}, "c_proj"}},
       .keys = {.norm_epsilon = "norm_epsilon",
                .embedding_dropout = "embedding_dropout",
                .residual_dropout = "residual_dropout"},
       .defaults = {.num_kv_heads = 2,
                    .max_positions = 4096,
                    .activation = "gelu_pytorch_tanh",
                    .norm_epsilon = 1e-5F,
                    .tied = true},
       .structure = {.layer_norms = true, .gated_mlp = false},
       .windows = Windows::EveryLayer,
       .qkv_bias = {"use_bias", true},
       .output_bias = {"use_bias", true},
       .mlp_bias = {"use_bias", true}},
      {.model_type = "gpt2",
       .names = {.root = "transformer.",
                 .embedding = "wte",
                 .positions = "wpe",
                 .final_norm = "ln_f",
                 .blocks = "h",
                 .attention_norm = "ln_1",
                 .mlp_norm = "ln_2",
                 .attention = "attn.",
                 .queries_keys_values = {"c_attn"},
                 .attention_output = "c_proj",
                 .mlp = {{"c_fc"}, "c_proj"}},
       .keys = {.hidden_size = "n_embd",
                .layers = "n_layer",
                .num_heads = "n_head",
                .mlp_size = "n_inner",
                .max_positions = "n_positions",
                .activation = "activation_function",
                .norm_epsilon = "layer_norm_epsilon",
                .attention_dropout = "attn_pdrop",
                .embedding_dropout = "embd_pdrop",
                .residual_dropout = "resid_pdrop"},
       .defaults = {.max_positions = 1024,
                    .activation = "gelu_new",
                    .norm_epsilon = 1e-5F,
                    .tied = true,
                    .attention_dropout = 0.1,
                    .embedding_dropout = 0.1,
                    .residual_dropout = 0.1},
       .structure =
           {.positions = nn::Positions::Learned, .layer_norms = true, .gated_mlp = false, .transposed = true},
       .qkv_bias = always,
       .output_bias = always,
       .mlp_bias = always,
       .trains_padding = true,
       .refine = refine_gpt2},
      {.model_type = "opt",
       .names = {.root = "model.decoder.",
                 .positions = "embed_positions",
                 .final_norm = "final_layer_norm",
                 .attention_norm = "self_attn_layer_norm",
                 .mlp_norm = "final_layer_norm",
                 .attention_output = "out_proj",
                 .mlp_module = "",
                 .mlp = {{"fc1"}, "fc2"}},
       .keys = {.mlp_size = "ffn_dim",
                .activation = "activation_function",
                .norm_epsilon = "",  // It is fixed.
                .initializer_range = "init_std",
                .residual_dropout = "dropout"},
       .defaults = {.activation = "relu",
                    .norm_epsilon = 1e-5F,
                    .tied = true,
                    .padding_id = 1,
                    .residual_dropout = 0.1},
       .structure = {.positions = nn::Positions::Learned,
                     .position_offset = 2,
                     .layer_norms = true,
                     .gated_mlp = false},
       .qkv_bias = {"enable_bias", true},
       .output_bias = {"enable_bias", true},
       .mlp_bias = {"enable_bias", true},
       .refine = refine_opt},
      {.model_type = "falcon",
       .names = {.root = "transformer.",
                 .embedding = "word_embeddings",
                 .final_norm = "ln_f",
                 .blocks = "h",
                 .attention = "self_attention.",
                 .queries_keys_values = {"query_key_value"},
                 .attention_output = "dense",
                 .mlp = {{"dense_h_to_4h"}, "dense_4h_to_h"}},
       .keys = {.num_kv_heads = "num_kv_heads",
                .mlp_size = "ffn_hidden_size",
                .activation = "activation",
                .norm_epsilon = "layer_norm_epsilon",
                .residual_dropout = "hidden_dropout"},
       .defaults = {.activation = "gelu", .norm_epsilon = 1e-5F, .tied = true},
       .structure = {.layer_norms = true, .gated_mlp = false, .interleaved_qkv = true},
       .qkv_bias = {"bias"},
       .output_bias = {"bias"},
       .mlp_bias = {"bias"},
       .trains_padding = true,
       .refine = refine_falcon},
  };
}

}  // namespace

std::span<const Family> families() {
  static const std::vector<Family> all = make_families();
  return all;
}

}  // namespace shoal::models
