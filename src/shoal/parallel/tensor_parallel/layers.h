#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/layout/tensor_spec.h"

// What the planner reads from names and shapes.
namespace shoal::tensor_parallel {

enum class Member { Weight, Bias, LoraDown, LoraUp };

struct TensorName {
  std::string_view module;
  Member member;
};

TensorName parse_name(std::string_view name);

// What a layer is for.
enum class LayerKind {
  Query,
  KeyOrValue,
  FusedQkv,
  Up,           // An MLP's gate or up projection.
  FusedGateUp,  // Both, one above the other.
  Output,       // Ends an attention block or an MLP.
  Unknown,      // Any other matrix.
  Embedding,
  Head,
  Replicated,  // Never cut: norms, routers, position tables.
};

struct Layer {
  std::string module;
  std::string weight;  // The tensor's name.
  LayerKind kind = LayerKind::Replicated;
  int64_t outputs = 0;  // Both are 0 if the weight is no matrix.
  int64_t inputs = 0;
  bool in_expert = false;  // Routed or shared.
  bool tied = false;       // A head that has no weight of its own.

  std::string_view parent() const;
  std::string_view last_name() const;
  bool is_linear() const {
    return kind != LayerKind::Embedding && kind != LayerKind::Head && kind != LayerKind::Replicated;
  }

  // Column or Row, as the kind suggests, or else Whole.
  layout::Style natural_style() const;
};

// One for each weight, and one for a tied head.
std::vector<Layer> find_layers(std::span<const layout::TensorSpec> tensors);

int input_axis(const layout::TensorSpec& matrix);
int output_axis(const layout::TensorSpec& matrix);

}  // namespace shoal::tensor_parallel
