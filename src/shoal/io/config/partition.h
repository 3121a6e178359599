#pragma once

#include <string>
#include <vector>

namespace shoal::config {

enum class PartitionType { Column, GatheredColumn, Row, Skip };

// One entry of tensor_parallel.partition_config.layer_specs.
struct LayerRule {
  std::vector<std::string> patterns;  // Regular expressions, matched from the start of a weight's name.
  PartitionType type = PartitionType::Column;
  std::vector<std::string> model_types;  // Empty matches every model.
  std::string source;                    // Names the rule in messages.
};

// What a ds_config says about splitting layers for tensor parallelism. By default the planner decides.
struct PartitionRules {
  std::vector<LayerRule> layers;  // The first matching rule applies.
  std::string preset;             // preset_model, whose rules are tried after `layers`.
  bool strict = false;            // A linear layer that no rule matches is an error.
  bool warnings_are_errors = false;
  bool split_head = true;  // Also applies to an embedding that is tied to the head.
  bool split_embedding = true;
  std::string source;  // The config keys that gave `layers` and `preset`, for messages.
};

}  // namespace shoal::config
