#include "shoal/training/memory/activations.h"

#include <algorithm>
#include <cmath>

#include "shoal/backend/ops/head_loss.h"
#include "shoal/core/parallel.h"
#include "shoal/nn/lora.h"

namespace shoal::memory {
namespace {

using layout::TensorSpec;
using nn::Wiring;

constexpr double kIndex = 8;

// A GPU's product of 16-bit values makes a weight's gradient in fp32, and only then adds it to the sum.
double gradient_product_bytes(const TensorSpec& spec, const Arithmetic& arithmetic) {
  return arithmetic.on_gpu && arithmetic.dtype != DType::Fp32 && spec.trainable ? kFp32 * spec.elements() : 0;
}

// Walks one block as its forward pass does, and adds up what each operation saves.
class BlockTally {
 public:
  BlockTally(const nn::ModelConfig& config, const std::string& module, const Specs& specs,
             const Arithmetic& arithmetic)
      : config_(config),
        module_(module),
        specs_(specs),
        arithmetic_(arithmetic),
        value_(bytes_of(arithmetic.dtype)),
        hidden_(config.hidden_size) {}

  Activations count(const nn::LayerConfig& layer) {
    const nn::Names& names = config_.names;
    const bool attention_keeps = add_linears(names.attention, names.queries_keys_values, hidden_);
    add_attention(layer);
    const bool mlp_keeps = layer.sparse ? add_experts() : add_mlp(names.mlp_module);
    if (config_.structure.wiring == Wiring::ParallelSharedNorm) {
      add_norm(attention_keeps || mlp_keeps);
    } else {
      add_norm(attention_keeps);
      add_norm(mlp_keeps);
    }
    // In fp32 two norms side by side save one tensor between them.
    if (config_.structure.wiring == Wiring::Parallel && value_ == kFp32) keep(-kFp32 * hidden_);
    for (const double rate : {config_.noise.attention_output, config_.noise.mlp_output}) {
      if (rate > 0) keep(hidden_);  // Dropout's mask.
    }
    if (config_.noise.router_jitter > 0) keep(value_ * hidden_);
    result_.scratch.per_token += 2 * value_ * hidden_;  // The residual's gradient, and a branch's.
    for (const auto& [name, spec] : specs_) {
      result_.scratch.fixed = std::max(result_.scratch.fixed, gradient_product_bytes(spec, arithmetic_));
    }
    return result_;
  }

 private:
  void keep(double bytes_per_token) { result_.kept.per_token += bytes_per_token; }
  void need(double bytes_per_token) {
    result_.scratch.per_token = std::max(result_.scratch.per_token, bytes_per_token);
  }

  const TensorSpec& weight(const std::string& linear) const {
    return specs_.at(module_ + linear + ".weight");
  }

  // The width that reaches a closing layer: only a Row layer's inputs arrive cut.
  static double inputs_of(const TensorSpec& spec) {
    return (spec.split.style == layout::Style::Row ? spec.shape
                                                   : spec.whole_shape())[spec.transposed ? 0 : 1];
  }

  // LayerNorm saves its input in fp32.
  double normed_value() const { return config_.structure.layer_norms ? kFp32 : value_; }

  // A CPU computes the results of RMSNorm and SwiGLU again in backward.
  void add_norm(bool output_is_needed) {
    const bool output_is_kept = output_is_needed && (arithmetic_.on_gpu || config_.structure.layer_norms);
    keep((normed_value() + (output_is_kept ? value_ : 0)) * hidden_);
  }

  // Returns whether any of these layers keeps the input that they share. A frozen one has no need to.
  bool add_linears(const std::string& parent, const nn::Siblings& linears, double inputs) {
    bool keeps = false;
    for (const std::string& linear : linears) {
      keeps |= weight(parent + linear).trainable;
      const auto down = specs_.find(concat(module_, parent, linear, nn::kLoraDown));
      if (down == specs_.end()) continue;
      keep(value_ * down->second.shape[0]);
      if (arithmetic_.lora_dropout) keep((value_ + 1) * inputs);  // Its own copy, and the mask.
      keeps |= !arithmetic_.lora_dropout && down->second.trainable;
    }
    return keeps;
  }

  void add_attention(const nn::LayerConfig& layer) {
    const nn::Names& names = config_.names;
    const double queries = inputs_of(weight(names.attention + names.attention_output));
    const double heads = queries / config_.head_dim;
    const double keys = std::ceil(heads * config_.num_kv_heads / config_.num_heads) * config_.head_dim;
    const bool output_keeps = add_linears(names.attention, {names.attention_output}, queries);
    if (config_.head_norms) keep(normed_value() * (queries + keys));
    const bool biased = config_.structure.positions == nn::Positions::Alibi;
    const bool drops = config_.noise.attention_weights > 0;
    if (!biased && (!arithmetic_.on_gpu || (value_ < kFp32 && !drops))) {
      keep(2 * value_ * (queries + keys) + kFp32 * heads);
      return need((2 * value_ + 2 * kFp32) * queries);
    }
    // ATen's attention takes fp32 copies with a key head for each query head, and keeps any mask.
    keep((4 * kFp32 + (output_keeps ? value_ : 0)) * queries);
    need(4 * kFp32 * queries);
    result_.kept.per_pair = kFp32 * (biased ? heads : (layer.window ? 1 : 0));
    if (!drops) return;
    // The weights before and after dropout, and its mask. Drawing that takes three tensors of 64-bit numbers.
    result_.kept.per_pair = (2 * kFp32 + 1) * heads;
    result_.scratch.per_pair = 3 * kIndex * heads;
  }

  // Returns whether the input is kept.
  bool add_mlp(const std::string& parent) {
    const nn::MlpNames& names = config_.names.mlp;
    const double width = inputs_of(weight(parent + names.down));
    const bool down_keeps = add_linears(parent, {names.down}, width);
    const double activated = down_keeps && (arithmetic_.on_gpu || !config_.structure.gated_mlp) ? value_ : 0;
    if (config_.structure.gated_mlp) {
      keep((2 * value_ + activated) * width);
      need((3 * value_ - activated + (names.up.size() == 1 ? value_ : 0)) * width);
    } else {
      const double saved = arithmetic_.on_gpu ? kFp32 : value_;
      keep((saved + activated) * width);
      need((2 * saved - activated) * width);
    }
    return add_linears(parent, names.up, hidden_);
  }

  bool add_experts() {
    const nn::ExpertNames& names = config_.names.experts;
    const double copies = config_.experts.per_token;  // Of each token.
    const TensorSpec& down = names.stacked ? specs_.at(module_ + names.module + names.each.down)
                                           : weight(names.module + "0." + names.each.down);
    const double width = down.shape.back();
    keep(copies * (value_ * (2 * hidden_ + 3 * width) + 5 * kIndex) + 2 * kFp32 * config_.experts.count);
    // The outputs are weighted and summed in fp32.
    need(copies * std::max((value_ < kFp32 ? 3 : 2) * kFp32 * hidden_, 2 * value_ * width));
    const bool router_keeps = weight(names.router).trainable;
    if (router_keeps && value_ < kFp32) keep(kFp32 * hidden_);
    bool keeps = router_keeps && value_ == kFp32;
    if (config_.experts.shared_size > 0) {
      keep(value_ * hidden_);
      keeps |= add_mlp(config_.names.mlp_module + "shared_expert.");
    }
    return keeps;
  }

  const nn::ModelConfig& config_;
  const std::string& module_;
  const Specs& specs_;
  Arithmetic arithmetic_;
  double value_;  // Bytes of one activation.
  double hidden_;
  Activations result_;
};

}  // namespace

Activations block_activations(const nn::ModelConfig& config, const nn::LayerConfig& layer,
                              const std::string& module, const Specs& specs, const Arithmetic& arithmetic) {
  return BlockTally(config, module, specs, arithmetic).count(layer);
}

Activations root_activations(const nn::ModelConfig& config, const Specs& specs,
                             const Arithmetic& arithmetic) {
  const double value = bytes_of(arithmetic.dtype);
  const double normed = config.structure.layer_norms ? kFp32 : value;
  const double rotation = config.rope ? kFp32 * config.head_dim : 0;
  const TensorSpec& head = specs.at(config.tied ? config.names.embedding_weight() : nn::kHeadName);
  // The last norm's input; the head's input and its gradient; the ids and targets.
  return {.kept = {.per_token = normed * config.hidden_size + 2 * value * config.embedding_size + rotation +
                                3 * kIndex},
          .scratch = {.fixed = gradient_product_bytes(head, arithmetic)}};
}

double logit_bytes(double tokens, double ids, const Arithmetic& arithmetic) {
  const double most = arithmetic.on_gpu ? ops::kLibraryChunkTokens : ops::kChunkTokens;
  const double chunk = tokens / std::max(1.0, std::ceil(tokens / most));
  return kFp32 * chunk * ids;
}

}  // namespace shoal::memory
