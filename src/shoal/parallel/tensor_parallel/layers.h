#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/parallel/tensor_parallel/plan.h"

// The planner's view of a model: one Layer for each weight. Biases and LoRA factors follow their layer.
namespace shoal::tensor_parallel {

enum class LayerPart { Weight, Bias, LoraDown, LoraUp };

struct TensorName {
  std::string_view module;
  LayerPart part;
};

TensorName parse_name(std::string_view name);

struct Layer {
  std::string module;
  std::string weight;   // The tensor's name.
  int64_t outputs = 0;  // Both widths are 0 unless the weight is a matrix.
  int64_t inputs = 0;
  LayerKind kind = LayerKind::Replicated;
  const Region* region = nullptr;
  std::span<const HeadRows> fused;
  bool in_expert = false;
  bool tied = false;  // An output head that shares the embedding's weight.

  std::string_view parent() const;
  std::string_view last_name() const;
  bool is_linear() const {
    return kind != LayerKind::Embedding && kind != LayerKind::Head && kind != LayerKind::Replicated;
  }

  // The width on the side that faces the rest of its region, which is the side that is split.
  int64_t inner_width() const { return kind == LayerKind::Output ? inputs : outputs; }

  // The style that it has when its region is split as a block: Column, Row, or else Whole.
  layout::Style natural_style() const;
};

// A layer with only its names and widths filled in.
Layer layer_of(const layout::TensorSpec& weight);

// The style that the rules ask for each layer, before the Plan checks it against the layer's region.
struct RequestedStyles {
  std::vector<layout::Style> styles;
  std::string source;
};

// Takes the rules from the first source that exists: the ds_config, transformers' plan, or the layers' kinds.
// Warns about a rule that matches nothing or cannot be followed.
RequestedStyles requested_styles(std::span<const Layer> layers, const PlanOptions& request);

}  // namespace shoal::tensor_parallel
