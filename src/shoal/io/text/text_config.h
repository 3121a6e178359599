#pragma once

#include "shoal/core/json.h"

namespace shoal::text {

// A multimodal model's config.json keeps settings such as "eos_token_id" under "text_config". This lifts
// those that the outer object leaves unset.
inline Json with_text_config(Json config) {
  if (!config.contains("text_config") || !config["text_config"].is_object()) return config;
  const Json inner = config["text_config"];
  for (const auto& [key, value] : inner.items()) {
    if (config[key].is_null()) config[key] = value;
  }
  return config;
}

}  // namespace shoal::text
