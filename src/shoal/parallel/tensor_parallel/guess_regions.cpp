#include <algorithm>
#include <map>

#include "shoal/parallel/tensor_parallel/layers.h"

namespace shoal::tensor_parallel {
namespace {

// The kind and the inner width of each matrix in a module.
using Signature = std::vector<std::pair<LayerKind, int64_t>>;

bool contains_any(const std::string& module, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return module.find(part) != module.npos; });
}

LayerKind guess_kind(const Layer& layer, layout::Role role) {
  using enum LayerKind;
  static const std::pair<LayerKind, std::vector<std::string_view>> known[] = {
      {Query, {"q_proj", "query", "wq"}},
      {KeyOrValue, {"k_proj", "v_proj", "key", "value", "wk", "wv"}},
      {FusedQkv, {"qkv_proj", "c_attn", "query_key_value", "Wqkv", "W_pack"}},
      {Up, {"gate_proj", "up_proj", "w1", "w3", "fc1", "fc_in", "c_fc", "dense_h_to_4h"}},
      {FusedGateUp, {"gate_up_proj", "input_linear"}},
      {Output,
       {"o_proj", "out_proj", "dense", "wo", "c_proj", "down_proj", "w2", "fc2", "fc_out", "dense_4h_to_h",
        "output_linear"}},
      {Embedding, {"embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings"}},
      {Head, {"lm_head", "embed_out"}},
      {Replicated,
       {"gate", "router", "shared_expert_gate", "project_in", "project_out", "wpe", "embed_positions"}}};
  if (contains_any(layer.module, {".router."})) return Replicated;
  for (const auto& [kind, names] : known) {
    if (std::ranges::count(names, layer.last_name()) > 0) return kind;
  }
  return role == layout::Role::Matrix ? Unknown : Replicated;
}

Region::Axis guess_axis(const Signature& found, const HeadLayout& geometry) {
  using enum LayerKind;
  const auto is = [&](const Signature& wanted) { return std::ranges::is_permutation(found, wanted); };
  const int64_t queries = geometry.num_heads * geometry.head_dim;
  const int64_t keys = geometry.num_kv_heads * geometry.head_dim;
  if (geometry.num_kv_heads > 0 && geometry.num_heads % geometry.num_kv_heads == 0 &&
      (is({{FusedQkv, queries + 2 * keys}, {Output, queries}}) ||
       is({{Query, queries}, {KeyOrValue, keys}, {KeyOrValue, keys}, {Output, queries}}))) {
    return Region::Axis::Heads;
  }
  const auto output = std::ranges::find(found, Output, &Signature::value_type::first);
  if (output == found.end()) return Region::Axis::None;
  const int64_t width = output->second;
  const bool is_mlp = is({{Up, width}, *output}) || is({{Up, width}, {Up, width}, *output}) ||
                      is({{FusedGateUp, 2 * width}, *output});
  return is_mlp ? Region::Axis::Features : Region::Axis::None;
}

}  // namespace

std::vector<Region> guess_regions(std::span<const layout::TensorSpec> tensors, const HeadLayout& geometry) {
  std::vector<Region> regions;
  std::map<std::string, std::pair<Signature, std::vector<Region::Member>>> by_parent;
  for (const layout::TensorSpec& tensor : tensors) {
    if (tensor.shape.size() < 2 || parse_name(tensor.name).part != LayerPart::Weight) continue;
    Layer layer = layer_of(tensor);
    layer.kind = guess_kind(layer, tensor.role);
    if (!layer.is_linear()) {
      regions.push_back({.members = {{tensor.name, layer.kind}}});
      continue;
    }
    auto& [signature, members] = by_parent[std::string(layer.parent())];
    signature.emplace_back(layer.kind, layer.inner_width());
    members.push_back({tensor.name, layer.kind,
                       tensor.shape.size() == 3 ||
                           contains_any(layer.module, {".experts.", ".shared_expert.", ".shared_experts."})});
  }
  for (auto& [parent, group] : by_parent) {
    regions.push_back({guess_axis(group.first, geometry), std::move(group.second), geometry});
  }
  return regions;
}

}  // namespace shoal::tensor_parallel
