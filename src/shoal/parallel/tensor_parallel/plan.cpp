#include "shoal/parallel/tensor_parallel/plan.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>

#include "shoal/core/layout/shares.h"
#include "shoal/core/strings.h"
#include "shoal/parallel/tensor_parallel/layers.h"

namespace shoal::tensor_parallel {
namespace {

using layout::Range;
using layout::Share;
using layout::Split;
using layout::Style;

int input_axis(const layout::TensorSpec& matrix) {
  return static_cast<int>(matrix.shape.size()) - (matrix.transposed ? 2 : 1);
}

int output_axis(const layout::TensorSpec& matrix) {
  return static_cast<int>(matrix.shape.size()) - (matrix.transposed ? 1 : 2);
}

// The layers in the order of their weights, and then a tied head if there is one. A weight that is in no
// region is replicated. The regions must outlive the result.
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
      layer.fused = member.fused;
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

// Divides `count` items into nearly equal parts, of which the first ones take the remainder.
Range part_of(int64_t count, int64_t parts, int64_t part) {
  const auto start = [&](int64_t i) { return i * (count / parts) + std::min(i, count % parts); };
  return {start(part), start(part + 1)};
}

std::vector<Range> partition_aligned(int64_t width, int ranks, int64_t alignment) {
  std::vector<Range> ranges;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range blocks = part_of(width / alignment, ranks, rank);
    ranges.push_back({blocks.begin * alignment, rank + 1 == ranks ? width : blocks.end * alignment});
  }
  return ranges;
}

int64_t widest(const std::vector<Range>& ranges) { return std::ranges::max(ranges, {}, &Range::size).size(); }

// Ranges that tile [0, width) and start on multiples of 16 or 8 where there are enough, which suits the
// matrix kernels.
std::vector<Range> partition_width(const Layer& layer, int64_t width, int ranks) {
  require(width >= ranks, "cannot split ", layer.module, ", of width ", width, ", among ", ranks,
          " tensor-parallel ranks; use at most ", width);
  std::vector<Range> fine = partition_aligned(width, ranks, width >= 8 * ranks ? 8 : 1);
  if (width < 16 * ranks) return fine;
  // Every rank waits for the one with the widest range, so aligning to 16 may widen that by 1/16 at most.
  std::vector<Range> coarse = partition_aligned(width, ranks, 16);
  return 16 * widest(coarse) <= 17 * widest(fine) ? coarse : fine;
}

// One rank's heads.
struct Heads {
  Range query;
  Range key;
};

// With more ranks than KV heads, a KV head is copied to several ranks, which divide its query heads.
std::vector<Heads> partition_heads(const HeadLayout& geometry, int ranks) {
  const int64_t keys = geometry.num_kv_heads;
  const int64_t group = geometry.num_heads / keys;
  std::vector<Heads> shares;
  if (ranks <= keys) {
    for (int rank = 0; rank < ranks; ++rank) {
      const Range key = part_of(keys, ranks, rank);
      shares.push_back({{key.begin * group, key.end * group}, key});
    }
    return shares;
  }
  for (int64_t key = 0; key < keys; ++key) {
    const int64_t holders = part_of(ranks, keys, keys - 1 - key).size();
    for (int64_t holder = 0; holder < holders; ++holder) {
      const Range query = part_of(group, holders, holder);
      shares.push_back({{key * group + query.begin, key * group + query.end}, {key, key + 1}});
    }
  }
  return shares;
}

// The outputs of a fused query, key and value matrix that belong to these heads.
Share fused_share(const HeadLayout& geometry, std::span<const HeadRows> parts, const Heads& heads) {
  const HeadRows usual[] = {{LayerKind::Query, geometry.head_dim},
                            {LayerKind::KeyOrValue, geometry.head_dim},
                            {LayerKind::KeyOrValue, geometry.head_dim}};
  if (parts.empty()) parts = usual;
  const int64_t groups = geometry.interleaved_qkv ? geometry.num_kv_heads : 1;
  Share share;
  int64_t first_row = 0;
  for (int64_t group = 0; group < groups; ++group) {
    for (const auto& [kind, width] : parts) {
      const bool by_kv_heads = kind == LayerKind::KeyOrValue;
      const int64_t count = (by_kv_heads ? geometry.num_kv_heads : geometry.num_heads) / groups;
      const Range present{group * count, (group + 1) * count};
      const Range own = present.overlap(by_kv_heads ? heads.key : heads.query);
      const Range rows{first_row + (own.begin - present.begin) * width,
                       first_row + (own.end - present.begin) * width};
      first_row += count * width;
      if (rows.empty()) continue;
      if (!share.empty() && share.back().end == rows.begin) {
        share.back().end = rows.end;
      } else {
        share.push_back(rows);
      }
    }
  }
  return share;
}

bool cuts_inputs(Style style) { return style == Style::Row || style == Style::SlicingRow; }

Split attention_split(const Layer& layer, const HeadLayout& geometry, int ranks) {
  require(geometry.num_heads >= ranks, "cannot split ", geometry.num_heads, " attention heads among ", ranks,
          " tensor-parallel ranks; use at most ", geometry.num_heads);
  Split split{.style = layer.natural_style(), .extent = layer.inner_width()};
  const bool by_kv_heads = layer.kind == LayerKind::KeyOrValue;
  const int64_t head_width = split.extent / (by_kv_heads ? geometry.num_kv_heads : geometry.num_heads);
  for (const Heads& heads : partition_heads(geometry, ranks)) {
    const Range own = by_kv_heads ? heads.key : heads.query;
    split.shares.push_back(layer.kind == LayerKind::FusedQkv
                               ? fused_share(geometry, layer.fused, heads)
                               : Share{{own.begin * head_width, own.end * head_width}});
  }
  return split;
}

Split mlp_split(const Layer& layer, int ranks) {
  Split split{.style = layer.natural_style(), .extent = layer.inner_width()};
  const int64_t step = layer.kind == LayerKind::InterleavedGateUp ? 2 : 1;
  const int64_t width = split.extent / (layer.kind == LayerKind::FusedGateUp ? 2 : step);
  for (const Range& own : partition_width(layer, width, ranks)) {
    Share& share = split.shares.emplace_back(Share{{step * own.begin, step * own.end}});
    if (layer.kind == LayerKind::FusedGateUp) share.push_back({width + own.begin, width + own.end});
  }
  return split;
}

// Splits a layer on its own. Its input and output are unsplit, so it slices the one or gathers the other.
Split lone_split(const Layer& layer, Style wanted, int ranks) {
  if (wanted == Style::Whole) return {};
  Split split{.style = wanted, .extent = cuts_inputs(wanted) ? layer.inputs : layer.outputs};
  if (wanted == Style::Column) split.style = Style::GatheredColumn;
  if (wanted == Style::Row) split.style = Style::SlicingRow;
  for (const Range& own : partition_width(layer, split.extent, ranks)) split.shares.push_back({own});
  return split;
}

// Replaces the indices of layers and experts, as in "model.layers.*.mlp.experts.*.up_proj".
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

TensorName parse_name(std::string_view name) {
  constexpr std::pair<std::string_view, LayerPart> kEndings[] = {{".lora_A.weight", LayerPart::LoraDown},
                                                                 {".lora_B.weight", LayerPart::LoraUp},
                                                                 {".weight", LayerPart::Weight},
                                                                 {".bias", LayerPart::Bias}};
  for (const auto& [ending, part] : kEndings) {
    if (name.ends_with(ending)) return {name.substr(0, name.size() - ending.size()), part};
  }
  // gpt-oss names the biases of a stack of experts after it, as in "down_proj_bias".
  if (name.ends_with("_proj_bias")) return {name.substr(0, name.rfind('_')), LayerPart::Bias};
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

Plan::Plan(std::span<const layout::TensorSpec> tensors, std::span<const Region> regions,
           const PlanOptions& request)
    : ranks_(request.ranks) {
  if (ranks_ == 1) return;
  const std::vector<Layer> layers = find_layers(tensors, regions);
  const RequestedStyles requested = requested_styles(layers, request);
  source_ = requested.source;

  // A region is split as a block only if the rules give every member its natural style.
  std::set<const Region*> broken_up;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (requested.styles[i] != layers[i].natural_style()) broken_up.insert(layers[i].region);
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    if (layer.outputs == 0) continue;
    Split& split = layers_[layer.module];
    if (!layer.is_linear() || layer.region->axis == Region::Axis::None || broken_up.contains(layer.region)) {
      split = lone_split(layer, requested.styles[i], ranks_);
    } else if (layer.region->axis == Region::Axis::Heads) {
      split = attention_split(layer, layer.region->geometry, ranks_);
    } else {
      split = mlp_split(layer, ranks_);
    }
  }
}

layout::TensorSpec Plan::apply(layout::TensorSpec whole, int rank) const {
  whole.split = {.rank = rank};
  const auto [module, part] = parse_name(whole.name);
  const auto layer = layers_.find(module);
  if (layer == layers_.end() || !layer->second.cuts()) return whole;
  const Split& split = layer->second;
  whole.split.style = split.style;
  const bool by_inputs = cuts_inputs(split.style);
  // Of a layer's other tensors, only lora_A has the input axis, and only lora_B and the bias the output axis.
  if (part != LayerPart::Weight && by_inputs != (part == LayerPart::LoraDown)) return whole;

  const int axis = part == LayerPart::Bias ? static_cast<int>(whole.shape.size()) - 1
                   : by_inputs             ? input_axis(whole)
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
