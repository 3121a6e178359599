#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The names of modules in Hugging Face weight files. The defaults are Llama's.
namespace shoal::nn {

inline constexpr const char* kHeadModule = "lm_head";
inline constexpr const char* kHeadName = "lm_head.weight";

inline std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// The names of linear layers that share an input, in order. A single name means that they are fused into one
// matrix.
using Siblings = std::vector<std::string>;

struct MlpNames {
  Siblings up = {"gate_proj", "up_proj"};
  std::string down = "down_proj";
};

struct ExpertNames {
  std::string router = "mlp.gate";
  std::string module = "mlp.experts.";
  MlpNames each;         // The modules under each expert's index.
  bool stacked = false;  // If set, `each` instead names two 3-D tensors that hold all the experts.
};

// The modules around the layers. Each spec inside a layer carries its own names.
struct Names {
  std::string root = "model.";  // The prefix of everything but the head.
  std::string embedding = "embed_tokens";
  std::string layers = "layers";

  std::string embedding_weight() const { return root + embedding + ".weight"; }
  std::string layer(int64_t index) const { return root + layers + "." + std::to_string(index); }
};

}  // namespace shoal::nn
