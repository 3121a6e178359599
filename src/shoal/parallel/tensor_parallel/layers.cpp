#include "shoal/parallel/tensor_parallel/layers.h"

#include <algorithm>
#include <map>

namespace shoal::tensor_parallel {

TensorName parse_name(std::string_view name) {
  constexpr std::pair<std::string_view, LayerPart> kEndings[] = {{".lora_A.weight", LayerPart::LoraDown},
                                                                 {".lora_B.weight", LayerPart::LoraUp},
                                                                 {".weight", LayerPart::Weight},
                                                                 {".bias", LayerPart::Bias}};
  for (const auto& [ending, part] : kEndings) {
    if (name.ends_with(ending)) return {name.substr(0, name.size() - ending.size()), part};
  }
  return {name, LayerPart::Weight};  // transformers 5 gives stacked experts no suffix.
}

std::string_view Layer::parent() const { return std::string_view(module).substr(0, module.rfind('.') + 1); }

std::string_view Layer::last_name() const { return std::string_view(module).substr(parent().size()); }

layout::Style Layer::natural_style() const {
  if (!is_linear() || kind == LayerKind::Unknown) return layout::Style::Whole;
  return kind == LayerKind::Output ? layout::Style::Row : layout::Style::Column;
}

Layer layer_of(const layout::TensorSpec& weight) {
  const std::string module(parse_name(weight.name).module);
  if (weight.shape.size() < 2) return {module, weight.name};
  return {module, weight.name, weight.shape[output_axis(weight)], weight.shape[input_axis(weight)]};
}

std::vector<Layer> find_layers(std::span<const layout::TensorSpec> tensors, std::span<const Region> regions) {
  std::vector<Layer> layers;
  std::map<std::string_view, size_t> indices;
  for (const layout::TensorSpec& tensor : tensors) {
    if (parse_name(tensor.name).part != LayerPart::Weight) continue;
    indices[tensor.name] = layers.size();
    layers.push_back(layer_of(tensor));
  }
  for (const Region& region : regions) {
    for (const Region::Member& member : region.members) {
      Layer& layer = layers[indices.at(member.weight)];
      layer.kind = member.kind;
      layer.region = &region;
      layer.in_expert = member.in_expert;
    }
  }
  const auto embedding = std::ranges::find(layers, LayerKind::Embedding, &Layer::kind);
  if (embedding != layers.end() && std::ranges::count(layers, LayerKind::Head, &Layer::kind) == 0) {
    layers.push_back({.module = "lm_head",
                      .weight = "lm_head.weight",
                      .outputs = embedding->outputs,
                      .inputs = embedding->inputs,
                      .kind = LayerKind::Head,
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
