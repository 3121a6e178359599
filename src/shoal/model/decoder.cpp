#include "shoal/model/decoder.h"

#include <memory>

#include "shoal/ops/swiglu.h"

namespace shoal::model {

Decoder::Block::Block(ParameterTable& table, const std::string& module, const ModelConfig& config,
                      std::optional<int64_t> window)
    : attention_norm_(table, module + ".input_layernorm", config.hidden_size, config.norm_epsilon),
      queries_keys_values_(
          table,
          {{module + ".self_attn.q_proj", config.query_heads * config.head_size, config.query_heads},
           {module + ".self_attn.k_proj", config.key_heads * config.head_size, config.key_heads},
           {module + ".self_attn.v_proj", config.key_heads * config.head_size, config.key_heads}},
          config.hidden_size, config.qkv_bias),
      attention_(table, module + ".self_attn", config, window),
      attention_output_(table, {{module + ".self_attn.o_proj", config.hidden_size}},
                        config.query_heads * config.head_size, config.output_bias),
      mlp_norm_(table, module + ".post_attention_layernorm", config.hidden_size, config.norm_epsilon),
      gate_up_(table,
               {{module + ".mlp.gate_proj", config.mlp_size}, {module + ".mlp.up_proj", config.mlp_size}},
               config.hidden_size, config.mlp_bias),
      down_(table, {{module + ".mlp.down_proj", config.hidden_size}}, config.mlp_size, config.mlp_bias) {}

at::Tensor Decoder::Block::operator()(const at::Tensor& input, const Sequences& sequences) const {
  const at::Tensor mixed = attention_(queries_keys_values_(attention_norm_(input), sequences), sequences);
  const at::Tensor hidden = input + attention_output_(mixed, sequences)[0];
  const ops::Tensors gate_up = gate_up_(mlp_norm_(hidden), sequences);
  return hidden + down_(ops::swiglu(gate_up[0], gate_up[1]), sequences)[0];
}

Decoder::Decoder(const ModelConfig& config, Tuning tuning)
    : rope_(config.rope),
      table_(std::move(tuning), "the embedding and head"),
      embedding_(table_, config),
      final_norm_(table_, "model.norm", config.hidden_size, config.norm_epsilon),
      head_(table_, config, embedding_) {
  for (size_t layer = 0; layer < config.windows.size(); ++layer) {
    const std::string module = concat("model.layers.", layer);
    table_.begin_unit(module);
    blocks_.emplace_back(table_, module, config, config.windows[layer]);
  }
  table_.check_selection();
}

at::Tensor Decoder::final_states(const Batch& batch, const BlockRunner& run) const {
  // Shared with the blocks, which a runner may keep to run again in backward.
  const auto sequences =
      std::make_shared<const Sequences>(Sequences{batch.offsets, batch.noise, rope_.rotation(batch.offsets)});
  at::Tensor hidden = embedding_(batch.ids);
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    const auto block = [this, layer, sequences](const at::Tensor& input) {
      return blocks_[layer](input, *sequences);
    };
    hidden = run(kRootUnit + 1 + layer, block, hidden);
  }
  return final_norm_(hidden).index_select(0, batch.wanted);
}

}  // namespace shoal::model
