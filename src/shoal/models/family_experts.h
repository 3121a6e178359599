#pragma once

#include <functional>
#include <string>

#include "shoal/nn/fields.h"
#include "shoal/nn/model_config.h"
#include "shoal/nn/moe.h"

// The readers of config.json for families with a mixture of experts.
namespace shoal::models::families {

// Says whether a layer has experts. An empty function stands for every layer.
using ExpertLayers = std::function<bool(int64_t layer)>;

// Qwen's choice, by "decoder_sparse_step" and "mlp_only_layers".
ExpertLayers qwen_expert_layers(const nn::Fields& config);

// Replaces the feed-forward with experts in the layers that have them. The counts, the activation and the
// width, whose key is `size_key`, are read here, and so is the width of a shared expert that has none yet.
// `moe` has the other settings.
void place_experts(const nn::Fields& config, const std::string& size_key, nn::MoeSpec moe,
                   nn::ModelConfig& model, const ExpertLayers& has_experts = {});

// The same for a family that has the routers' auxiliary loss.
void read_experts(const nn::Fields& config, const std::string& size_key, const nn::MoeSpec& moe,
                  nn::ModelConfig& model, const ExpertLayers& has_experts = {});

// DeepSeek-V3's experts, with its defaults: a sigmoid router with groups, and a shared expert without a gate.
void read_deepseek_experts(nn::Fields& config, nn::ModelConfig& model);

// transformers saves experts either one by one or in 3-D stacks, and config.json does not say which. This
// gives each layer the names that the files use. `is_stored` takes the full name of one of the model's
// tensors.
void follow_stored_experts(const std::function<bool(const std::string& tensor)>& is_stored,
                           nn::ModelConfig& model);

}  // namespace shoal::models::families
