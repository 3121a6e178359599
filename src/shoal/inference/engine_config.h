#pragma once

#include <memory>
#include <optional>
#include <string>

#include "shoal/inference/limits.h"

namespace shoal::inference {

inline constexpr int64_t kMostDraftTokens = 32;

// What the user chose. By default, drafts come from the prompt wherever that changes no bit of any reply.
struct SpeculationChoices {
  std::optional<std::string> method;    // "ngram", "off", or the folder or hub name of a draft model.
  std::optional<int64_t> draft_tokens;  // A fixed length for drafts. By default the length adapts.
};

struct Speculation {
  std::optional<int64_t> draft_tokens;
  std::shared_ptr<ModelRunner> draft_model;  // Not yet loaded. If null, drafts come from the prompt alone.
  Limits draft_limits{};
};

struct EngineConfig {
  Limits limits;
  std::optional<Speculation> speculation;
};

// Call it on rank 0, which alone holds a draft model. That model is checked, but its weights are not read.
EngineConfig configure_engine(const ModelInfo& model, const LimitChoices& limits,
                              const SpeculationChoices& speculation, const Resources& rank);

}  // namespace shoal::inference
