#include "shoal/parallel/tensor_parallel/layers.h"

#include <algorithm>
#include <map>

namespace shoal::tensor_parallel {
namespace {

using Names = std::initializer_list<std::string_view>;

const std::map<std::string_view, LayerKind>& kinds_by_name() {
  static const auto kinds = [] {
    std::map<std::string_view, LayerKind> table;
    const auto add = [&](LayerKind kind, Names names) {
      for (const std::string_view name : names) table[name] = kind;
    };
    add(LayerKind::Query, {"q_proj", "query", "wq"});
    add(LayerKind::KeyOrValue, {"k_proj", "v_proj", "key", "value", "wk", "wv"});
    add(LayerKind::FusedQkv, {"qkv_proj", "c_attn", "query_key_value", "Wqkv", "W_pack"});
    add(LayerKind::Up, {"gate_proj", "up_proj", "w1", "w3", "fc1", "fc_in", "c_fc", "dense_h_to_4h"});
    add(LayerKind::FusedGateUp, {"gate_up_proj", "input_linear"});
    add(LayerKind::Output, {"o_proj", "out_proj", "dense", "wo", "c_proj", "down_proj", "w2", "fc2", "fc_out",
                            "dense_4h_to_h", "output_linear"});
    add(LayerKind::Embedding, {"embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings"});
    add(LayerKind::Head, {"lm_head", "embed_out"});
    add(LayerKind::Replicated,
        {"gate", "router", "shared_expert_gate", "project_in", "project_out", "wpe", "embed_positions"});
    return table;
  }();
  return kinds;
}

bool has_part(const std::string& module, Names parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return module.find(part) != module.npos; });
}

LayerKind kind_of(const Layer& layer, layout::Role role) {
  if (has_part(layer.module, {".router."})) return LayerKind::Replicated;
  const auto known = kinds_by_name().find(layer.last_name());
  if (known != kinds_by_name().end()) return known->second;
  return role == layout::Role::Matrix ? LayerKind::Unknown : LayerKind::Replicated;
}

}  // namespace

TensorName parse_name(std::string_view name) {
  constexpr std::pair<std::string_view, Member> kEndings[] = {{".lora_A.weight", Member::LoraDown},
                                                              {".lora_B.weight", Member::LoraUp},
                                                              {".weight", Member::Weight},
                                                              {".bias", Member::Bias}};
  for (const auto& [ending, member] : kEndings) {
    if (name.ends_with(ending)) return {name.substr(0, name.size() - ending.size()), member};
  }
  return {name, Member::Weight};  // A stack of experts, as transformers 5 names it.
}

std::string_view Layer::parent() const { return std::string_view(module).substr(0, module.rfind('.') + 1); }

std::string_view Layer::last_name() const { return std::string_view(module).substr(parent().size()); }

layout::Style Layer::natural_style() const {
  if (!is_linear() || kind == LayerKind::Unknown) return layout::Style::Whole;
  return kind == LayerKind::Output ? layout::Style::Row : layout::Style::Column;
}

std::vector<Layer> find_layers(std::span<const layout::TensorSpec> tensors) {
  std::vector<Layer> layers;
  for (const layout::TensorSpec& tensor : tensors) {
    const TensorName name = parse_name(tensor.name);
    if (name.member != Member::Weight) continue;
    Layer& layer = layers.emplace_back(Layer{std::string(name.module), tensor.name});
    if (tensor.shape.size() < 2) continue;
    layer.kind = kind_of(layer, tensor.role);
    layer.outputs = tensor.shape[output_axis(tensor)];
    layer.inputs = tensor.shape[input_axis(tensor)];
    layer.in_expert = tensor.shape.size() == 3 ||
                      has_part(layer.module, {".experts.", ".shared_expert.", ".shared_experts."});
  }
  const auto embedding = std::ranges::find(layers, LayerKind::Embedding, &Layer::kind);
  if (embedding != layers.end() && std::ranges::count(layers, LayerKind::Head, &Layer::kind) == 0) {
    layers.push_back({.module = "lm_head",
                      .weight = "lm_head.weight",
                      .kind = LayerKind::Head,
                      .outputs = embedding->outputs,
                      .inputs = embedding->inputs,
                      .tied = true});
  }
  return layers;
}

int input_axis(const layout::TensorSpec& matrix) {
  return static_cast<int>(matrix.shape.size()) - (matrix.transposed ? 2 : 1);
}

int output_axis(const layout::TensorSpec& matrix) {
  return static_cast<int>(matrix.shape.size()) - (matrix.transposed ? 1 : 2);
}

}  // namespace shoal::tensor_parallel
