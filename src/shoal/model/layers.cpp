#include "shoal/model/layers.h"

#include "shoal/ops/attention.h"
#include "shoal/ops/dropout.h"
#include "shoal/ops/embedding.h"
#include "shoal/ops/linear.h"
#include "shoal/ops/rms_norm.h"

namespace shoal::model {
namespace {

using layout::Fill;
using layout::Role;

layout::TensorSpec token_table(const char* name, const ModelConfig& config) {
  return {.name = name, .shape = {config.vocabulary_size, config.hidden_size}, .role = Role::Embedding};
}

}  // namespace

Projection::Projection(ParameterTable& table, const std::vector<Part>& parts, int64_t inputs, bool bias)
    : lora_(table.lora()) {
  for (const auto& [module, outputs, heads] : parts) {
    Weights weights{&table.add({.name = module + ".weight", .shape = {outputs, inputs}, .heads = heads})};
    if (bias) weights.bias = &table.add({module + ".bias", {outputs}, Role::Vector, Fill::Zeros});
    if (table.adapts(module)) {
      weights.lora_down =
          &table.add({module + kLoraDown, {lora_->rank, inputs}, Role::Matrix, Fill::UniformByInputs});
      weights.lora_up = &table.add({module + kLoraUp, {outputs, lora_->rank}, Role::Matrix, Fill::Zeros});
    }
    parts_.push_back(weights);
  }
}

ops::Tensors Projection::operator()(const at::Tensor& x, const Sequences& sequences) const {
  ops::Tensors outputs;
  for (const Weights& part : parts_) {
    at::Tensor output = ops::linear(x, *part.weight, part.bias);
    if (part.lora_down != nullptr) output = output.add(adapter_output(part, x, sequences), lora_->scale());
    outputs.push_back(output);
  }
  return outputs;
}

at::Tensor Projection::adapter_output(const Weights& part, const at::Tensor& x,
                                      const Sequences& sequences) const {
  at::Tensor input = x;
  if (lora_->dropout > 0 && !sequences.noise.empty()) {
    std::vector<RandomKey> keys = sequences.noise;
    for (RandomKey& key : keys) key = key.with(part.weight->spec().name);
    input = ops::dropout(x, lora_->dropout, sequences.offsets, keys);
  }
  return ops::linear(ops::linear(input, *part.lora_down), *part.lora_up);
}

Norm::Norm(ParameterTable& table, const std::string& module, int64_t width, float epsilon)
    : weight_(table.add({module + ".weight", {width}, Role::Vector, Fill::Ones})), epsilon_(epsilon) {}

at::Tensor Norm::operator()(const at::Tensor& x) const { return ops::rms_norm(x, weight_, epsilon_); }

Attention::Attention(ParameterTable& table, const std::string& module, const ModelConfig& config,
                     std::optional<int64_t> window)
    : head_size_(config.head_size), window_(window) {
  if (!config.head_norms) return;
  query_norm_.emplace(table, module + ".q_norm", head_size_, config.norm_epsilon);
  key_norm_.emplace(table, module + ".k_norm", head_size_, config.norm_epsilon);
}

at::Tensor Attention::operator()(const ops::Tensors& projected, const Sequences& sequences) const {
  const auto place = [&](const at::Tensor& heads, const std::optional<Norm>& norm) {
    return ops::rotate(norm ? (*norm)(heads) : heads, sequences.rotation);
  };
  const at::Tensor queries = place(projected[0], query_norm_);
  const at::Tensor keys = place(projected[1], key_norm_);
  return ops::attention(queries, keys, projected[2], {sequences.offsets, head_size_, window_});
}

Embedding::Embedding(ParameterTable& table, const ModelConfig& config)
    : table_(table.add(token_table(kEmbeddingName, config), config.tied ? kHeadName : "")),
      padding_id_(config.padding_id) {}

at::Tensor Embedding::operator()(const at::Tensor& ids) const {
  return ops::embedding(ids, table_, padding_id_);
}

Head::Head(ParameterTable& table, const ModelConfig& config, const Embedding& embedding)
    : weight_(config.tied ? embedding.table_ : table.add(token_table(kHeadName, config))) {}

ops::HeadLoss Head::loss(const at::Tensor& hidden, const at::Tensor& targets,
                         std::optional<float> gradient_scale) const {
  return ops::head_loss(hidden, weight_, targets, gradient_scale);
}

}  // namespace shoal::model
