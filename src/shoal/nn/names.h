#pragma once

#include <string>
#include <vector>

// What a family's modules are called in its weight files. The defaults are Llama's.
namespace shoal::nn {

inline constexpr const char* kHeadModule = "lm_head";
inline constexpr const char* kHeadName = "lm_head.weight";

inline std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// Layers that share an input are listed in order, or as one name if they are stored as one matrix.
using Siblings = std::vector<std::string>;

struct MlpNames {
  Siblings up = {"gate_proj", "up_proj"};
  std::string down = "down_proj";
};

struct ExpertNames {
  std::string router = "mlp.gate";
  std::string module = "mlp.experts.";
  MlpNames each;         // Modules under each expert's number.
  bool stacked = false;  // Instead, `each` names two tensors that hold all the experts.
};

struct Names {
  std::string root = "model.";  // Before all but the head.
  std::string embedding = "embed_tokens";
  std::string positions;
  std::string final_norm = "norm";
  std::string blocks = "layers";

  // Within a block.
  std::string attention_norm = "input_layernorm";
  std::string mlp_norm = "post_attention_layernorm";
  std::string attention = "self_attn.";
  Siblings queries_keys_values = {"q_proj", "k_proj", "v_proj"};
  std::string attention_output = "o_proj";
  std::string query_norm = "q_norm";
  std::string key_norm = "k_norm";
  std::string mlp_module = "mlp.";
  MlpNames mlp;
  ExpertNames experts;

  std::string embedding_weight() const { return root + embedding + ".weight"; }
};

}  // namespace shoal::nn
