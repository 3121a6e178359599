#pragma once

#include <optional>
#include <vector>

#include "shoal/backend/ops/activation.h"
#include "shoal/nn/names.h"
#include "shoal/nn/rope.h"

namespace shoal::nn {

enum class Positions { Rotary, Learned, Alibi };

// Where a block's two norms stand.
enum class Wiring {
  NormBefore,          // Attention, then the MLP, each on its normed input.
  NormAfter,           // Each one's sum with the residual is normed.
  Parallel,            // Both read the block's input, each through its own norm.
  ParallelSharedNorm,  // The same, through one norm.
};

// The differences between families that take no number from config.json. The defaults are Llama's.
struct Structure {
  Positions positions = Positions::Rotary;
  int64_t position_offset = 0;  // The row of a learned table that the first token reads.
  Wiring wiring = Wiring::NormBefore;
  bool layer_norms = false;  // LayerNorm with a bias, in place of RMSNorm.
  bool final_norm = true;
  bool gated_mlp = true;         // SwiGLU, in place of one activation.
  bool interleaved_qkv = false;  // The fused matrix holds, for each key head, its queries, key and value.
  bool transposed = false;       // The blocks' matrices are stored as [inputs, outputs].
  bool head_bias = false;
};

struct LayerConfig {
  std::optional<int64_t> window;  // Empty if it sees the whole sequence.
  float attention_scale;
  bool sparse = false;  // It has experts in place of the MLP.
};

struct ExpertConfig {
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t size = 0;
  int64_t shared_size = 0;    // Of an expert that every token visits, if there is one.
  bool renormalize = true;    // A token's weights are scaled to a sum of 1.
  double balance_weight = 0;  // Of the router's auxiliary loss.
};

// The rates of the noise that the model has in training.
struct NoiseConfig {
  double embedding = 0;  // These four are dropout's.
  double attention_weights = 0;
  double attention_output = 0;
  double mlp_output = 0;
  bool outputs_share_mask = false;  // Attention's and the MLP's are dropped together, as one sum.
  double layer_drop = 0;
  double router_jitter = 0;
};

// What the decoder needs of config.json, with the family's differences settled.
struct ModelConfig {
  Json json;  // The file as it was read.
  std::string model_type;
  Names names;
  Structure structure;
  int64_t vocabulary_size;
  int64_t max_positions;
  int64_t hidden_size;
  int64_t embedding_size;  // If it is not the hidden size, a linear layer lies at each end of the blocks.
  int64_t mlp_size;
  int64_t num_heads;
  int64_t num_kv_heads;
  int64_t head_dim;
  std::vector<LayerConfig> layers;
  ExpertConfig experts;
  ops::Activation activation;
  bool qkv_bias;
  bool output_bias;
  bool mlp_bias;
  bool head_norms;  // A norm on each query and key head, before RoPE.
  bool tied;        // The output head is the embedding.
  float norm_epsilon;
  double embedding_scale = 1;
  double residual_scale = 1;  // Of what attention and the MLP add.
  double logit_scale = 1;
  std::optional<int64_t> padding_id;
  double initializer_range;
  std::optional<Rope> rope;
  NoiseConfig noise;
};

}  // namespace shoal::nn
