#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::qwen3_5_moe_text(nn::Fields& config) {
  config.set_defaults({{"hidden_size", 2048},
                       {"num_hidden_layers", 40},
                       {"num_key_value_heads", 2},
                       {"num_experts", 256},
                       {"num_experts_per_tok", 8},
                       {"moe_intermediate_size", 512},
                       {"shared_expert_intermediate_size", 512}});
  nn::ModelConfig model = qwen3_5_text(config);
  const nn::MoeSpec::SharedExpert shared{{.prefix = "mlp.shared_expert."}, "mlp.shared_expert_gate"};
  read_experts(config, "moe_intermediate_size", {.router = {.renormalize = true}, .shared = shared}, model);
  return model;
}
