#pragma once

#include <string>
#include <vector>

namespace shoal::config {

enum class PartitionType { Column, GatheredColumn, Row, Skip };

// One of partition_config's layer_specs.
struct LayerRule {
  std::vector<std::string> patterns;  // Regular expressions, matched from the start of a weight's name.
  PartitionType type = PartitionType::Column;
  std::vector<std::string> model_types;  // Empty is all.
  std::string source;                    // Names the rule in messages.
};

// What a ds_config says about how to split a model. The default leaves it all to the planner.
struct PartitionRules {
  std::vector<LayerRule> layers;  // The first that matches decides.
  std::string preset;             // Whose rules follow those.
  bool strict = false;            // A linear layer that no rule matches is an error.
  bool warnings_are_errors = false;
  bool split_head = true;  // Also decides for an embedding that is tied to it.
  bool split_embedding = true;
  std::string source;  // The keys that gave the layers and the preset.
};

}  // namespace shoal::config
