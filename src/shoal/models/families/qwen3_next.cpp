#include "shoal/models/family.h"
#include "shoal/nn/gated_delta_net.h"

shoal::nn::ModelConfig shoal::models::families::qwen3_next(nn::Fields& config) {
  config.set_defaults({{"vocab_size", 151936},
                       {"hidden_size", 2048},
                       {"intermediate_size", 5632},
                       {"num_hidden_layers", 48},
                       {"num_key_value_heads", 2},
                       {"num_experts", 512},
                       {"num_experts_per_tok", 10},
                       {"moe_intermediate_size", 512},
                       {"shared_expert_intermediate_size", 512}});
  nn::ModelConfig model = qwen3_5_text(config);
  for (nn::LayerSpec& layer : model.layers) {
    if (auto* linear = layer.find<nn::GatedDeltaNetSpec>()) linear->interleaved = true;
  }
  const nn::MoeSpec::SharedExpert shared{{.prefix = "mlp.shared_expert."}, "mlp.shared_expert_gate"};
  const bool renormalize = config.get("norm_topk_prob", true);
  read_experts(config, "moe_intermediate_size", {.router = {.renormalize = renormalize}, .shared = shared},
               model, qwen_expert_layers(config));
  return model;
}
