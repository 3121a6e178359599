#include "shoal/models/base_files.h"

#include "shoal/core/layout/shares.h"
#include "shoal/core/log.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/models/model_config.h"
#include "shoal/nn/moe.h"

namespace shoal::models {
namespace {

bool holds_different_values(const hub::WeightFiles& files, const std::string& one, const std::string& other) {
  if (files.find(one) == nullptr || files.find(other) == nullptr) return false;
  if (files.find(one)->shape != files.find(other)->shape) return true;
  for (const layout::Range chunk : layout::chunks_of({0, files.find(one)->elements()})) {
    const auto values = [&](const std::string& name) {
      return checkpoint::read_range(files, name, chunk).to(at::kFloat);
    };
    if (!values(one).equal(values(other))) return true;
  }
  return false;
}

// transformers 5 can save each layer's experts as 3-D stacks, as it holds them in memory.
void follow_stacked_experts(const hub::WeightFiles& files, nn::ModelConfig& config) {
  const auto is_stack = [](const std::string& name) { return name.ends_with(".experts.gate_up_proj"); };
  const std::vector<std::string> stored = files.names();
  const auto stack = std::ranges::find_if(stored, is_stack);
  if (stack == stored.end()) return;
  const bool in_mlp = stack->ends_with(".mlp.experts.gate_up_proj");
  const nn::ExpertNames names{.router = in_mlp ? "mlp.gate" : "block_sparse_moe.router",
                              .module = in_mlp ? "mlp.experts." : "block_sparse_moe.experts.",
                              .each = {{"gate_up_proj"}, "down_proj"},
                              .stacked = true};
  for (nn::LayerSpec& layer : config.layers) {
    if (auto* moe = layer.find<nn::MoeSpec>()) moe->names = names;
  }
}

}  // namespace

std::optional<hub::WeightFiles> open_base(const fs::path& folder, bool random_weights) {
  if (random_weights || std::distance(fs::directory_iterator(folder), {}) == 1) {
    log_info("Starting from random weights",
             random_weights ? "" : ", since the model's folder has only config.json");
    return std::nullopt;
  }
  require(hub::has_weights(folder), folder,
          " has no model.safetensors; add the weights, or pass --random-init to train from scratch");
  return hub::WeightFiles(folder);
}

std::string stored_name(const hub::WeightFiles& files, const std::string& name) {
  const std::string bare = name.substr(name.find('.') + 1);
  return files.find(name) == nullptr && files.find(bare) != nullptr ? bare : name;
}

bool is_buffer(const std::string& name) {
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

nn::ModelConfig read_base_config(const fs::path& folder, const std::optional<hub::WeightFiles>& files) {
  nn::ModelConfig config = read_model_config(folder);
  if (!files) return config;
  follow_stacked_experts(*files, config);
  if (config.tied &&
      holds_different_values(*files, nn::kHeadName, stored_name(*files, config.names.embedding_weight()))) {
    log_warning(folder, " ties ", nn::kHeadName,
                " to the embedding but stores different values; as in transformers, they stay apart");
    config.tied = false;
  }
  return config;
}

}  // namespace shoal::models
