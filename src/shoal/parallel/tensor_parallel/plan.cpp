#include "shoal/parallel/tensor_parallel/plan.h"

#include <algorithm>
#include <iomanip>

#include "shoal/core/layout/shares.h"
#include "shoal/core/strings.h"
#include "shoal/parallel/tensor_parallel/partition.h"
#include "shoal/parallel/tensor_parallel/requested_styles.h"

namespace shoal::tensor_parallel {
namespace {

using layout::Range;
using layout::Share;
using layout::Split;
using layout::Style;

// The linear layers that one module holds.
using Group = std::vector<const Layer*>;

bool cuts_inputs(Style style) { return style == Style::Row || style == Style::SlicingRow; }

// The size of the axis that a layer's kind cuts.
int64_t inner_width(const Layer& layer) {
  return layer.kind == LayerKind::Output ? layer.inputs : layer.outputs;
}

// Whether the group has exactly these kinds, each with that inner width.
bool consists_of(const Group& group, const std::vector<std::pair<LayerKind, int64_t>>& wanted) {
  std::vector<std::pair<LayerKind, int64_t>> found;
  for (const Layer* layer : group) found.emplace_back(layer->kind, inner_width(*layer));
  return std::ranges::is_permutation(found, wanted);
}

bool is_attention(const Group& group, const Geometry& geometry) {
  if (geometry.num_kv_heads < 1 || geometry.num_heads % geometry.num_kv_heads != 0) return false;
  const int64_t queries = geometry.num_heads * geometry.head_dim;
  const int64_t keys = geometry.num_kv_heads * geometry.head_dim;
  return consists_of(group, {{LayerKind::FusedQkv, queries + 2 * keys}, {LayerKind::Output, queries}}) ||
         consists_of(group, {{LayerKind::Query, queries},
                             {LayerKind::KeyOrValue, keys},
                             {LayerKind::KeyOrValue, keys},
                             {LayerKind::Output, queries}});
}

const Layer* output_layer(const Group& group) {
  const auto found = std::ranges::find(group, LayerKind::Output, &Layer::kind);
  return found == group.end() ? nullptr : *found;
}

bool is_mlp(const Group& group) {
  if (output_layer(group) == nullptr) return false;
  const int64_t width = output_layer(group)->inputs;
  return consists_of(group, {{LayerKind::Up, width}, {LayerKind::Output, width}}) ||
         consists_of(group, {{LayerKind::Up, width}, {LayerKind::Up, width}, {LayerKind::Output, width}}) ||
         consists_of(group, {{LayerKind::FusedGateUp, 2 * width}, {LayerKind::Output, width}});
}

std::vector<Range> partition_or_refuse(const Layer& layer, int64_t width, int ranks) {
  require(width >= ranks, "cannot split ", layer.module, ", of width ", width, ", among ", ranks,
          " tensor-parallel ranks; use at most ", width);
  return partition_width(width, ranks);
}

Split attention_split(const Layer& layer, const Geometry& geometry, int ranks) {
  require(geometry.num_heads >= ranks, "cannot split ", geometry.num_heads, " attention heads among ", ranks,
          " tensor-parallel ranks; use at most ", geometry.num_heads);
  Split split{.style = layer.natural_style(), .extent = inner_width(layer)};
  for (const Heads& heads : partition_heads(geometry, ranks)) {
    const Range own = layer.kind == LayerKind::KeyOrValue ? heads.key : heads.query;
    split.shares.push_back(layer.kind == LayerKind::FusedQkv
                               ? fused_share(geometry, heads)
                               : Share{{own.begin * geometry.head_dim, own.end * geometry.head_dim}});
  }
  return split;
}

Split mlp_split(const Layer& layer, int64_t width, int ranks) {
  Split split{.style = layer.natural_style(), .extent = inner_width(layer)};
  for (const Range& own : partition_or_refuse(layer, width, ranks)) {
    Share& share = split.shares.emplace_back(Share{own});
    if (layer.kind == LayerKind::FusedGateUp) share.push_back({width + own.begin, width + own.end});
  }
  return split;
}

// For a layer whose neighbours take and give whole activations.
Split lone_split(const Layer& layer, Style wanted, int ranks) {
  if (wanted == Style::Whole) return {};
  Split split{.style = wanted, .extent = cuts_inputs(wanted) ? layer.inputs : layer.outputs};
  if (wanted == Style::Column) split.style = Style::GatheredColumn;
  if (wanted == Style::Row) split.style = Style::SlicingRow;
  for (const Range& own : partition_or_refuse(layer, split.extent, ranks)) split.shares.push_back({own});
  return split;
}

// Layers and experts of every number read the same: "model.layers.*.mlp.experts.*.up_proj".
std::string without_numbers(const std::string& module) {
  std::vector<std::string> parts;
  std::istringstream text(module);
  for (std::string part; std::getline(text, part, '.');) {
    parts.push_back(part.find_first_not_of("0123456789") == std::string::npos ? "*" : part);
  }
  return join(parts, ".");
}

std::string describe_split(const Split& split) {
  constexpr std::string_view kStyles[] = {"whole", "column",      "gathered column",
                                          "row",   "slicing row", "vocabulary"};
  const std::string_view style = kStyles[static_cast<size_t>(split.style)];
  if (!split.cuts()) return std::string(style);
  std::vector<int64_t> sizes;
  sizes.reserve(split.shares.size());
  for (const Share& share : split.shares) sizes.push_back(layout::count_below(share, split.extent));
  const bool copies = !layout::copied_ranges(split).empty();
  return concat(style, ", ", split.extent, " as ", join(sizes, " + "),
                copies ? " (key heads are copied)" : "");
}

}  // namespace

Plan::Plan(std::span<const layout::TensorSpec> tensors, const PlanOptions& request) : ranks_(request.ranks) {
  if (ranks_ == 1) return;
  const std::vector<Layer> layers = find_layers(tensors);
  const RequestedStyles requested = requested_styles(layers, request);
  source_ = requested.source;
  const auto wanted = [&](const Layer* layer) { return requested.styles[layer - layers.data()]; };

  std::map<std::string_view, Group> groups;
  for (const Layer& layer : layers) {
    if (layer.is_linear()) {
      groups[layer.parent()].push_back(&layer);
    } else if (layer.outputs > 0) {
      layers_[layer.module] = lone_split(layer, wanted(&layer), ranks_);
    }
  }
  for (const auto& [parent, group] : groups) {
    const bool paired = std::ranges::all_of(
        group, [&](const Layer* layer) { return wanted(layer) == layer->natural_style(); });
    const bool attention = paired && is_attention(group, request.geometry);
    const bool mlp = paired && is_mlp(group);
    for (const Layer* layer : group) {
      layers_[layer->module] = attention ? attention_split(*layer, request.geometry, ranks_)
                               : mlp     ? mlp_split(*layer, output_layer(group)->inputs, ranks_)
                                         : lone_split(*layer, wanted(layer), ranks_);
    }
  }
}

layout::TensorSpec Plan::apply(layout::TensorSpec whole, int rank) const {
  whole.split = {.rank = rank};
  const auto [module, member] = parse_name(whole.name);
  const auto layer = layers_.find(module);
  if (layer == layers_.end() || !layer->second.cuts()) return whole;
  const Split& split = layer->second;
  whole.split.style = split.style;
  const bool by_inputs = cuts_inputs(split.style);
  if (member != Member::Weight && by_inputs != (member == Member::LoraDown)) return whole;

  const int axis = member == Member::Bias ? static_cast<int>(whole.shape.size()) - 1
                   : by_inputs            ? input_axis(whole)
                                          : output_axis(whole);
  ensure(whole.shape.at(axis) == split.extent, whole.name, " does not have the shape of its layer");
  whole.split = {split.style, axis, split.extent, split.shares, rank};
  whole.shape[axis] = layout::count_below(split.shares.at(rank), split.extent);
  return whole;
}

std::string Plan::describe() const {
  if (ranks_ == 1) return "Tensor parallelism is off";
  std::map<std::pair<std::string, std::string>, std::vector<std::string_view>> kinds;
  for (const auto& [module, split] : layers_) {
    kinds[{without_numbers(module), describe_split(split)}].push_back(module);
  }
  std::vector<std::pair<std::string, std::string>> lines;
  size_t width = 0;
  for (const auto& [kind, modules] : kinds) {
    lines.emplace_back(
        modules.size() == 1 ? std::string(modules.front()) : concat(kind.first, " (", modules.size(), ")"),
        kind.second);
    width = std::max(width, lines.back().first.size());
  }
  std::string text = concat("Tensor parallelism over ", ranks_, " ranks, from ", source_, ":");
  for (const auto& [name, split] : lines) {
    text += concat("\n  ", std::left, std::setw(width), name, "  ", split);
  }
  return text;
}

}  // namespace shoal::tensor_parallel
