#pragma once

#include <deque>
#include <string>
#include <vector>

#include "shoal/frontends/serve/protocols.h"
#include "shoal/inference/engine.h"

namespace shoal::serve {

struct ModelChoices {
  std::string name;
  std::vector<std::string> adapter_names;  // One for each of the runner's adapters, all different.
  std::optional<fs::path> chat_template;   // These two apply to the adapters too.
  std::optional<fs::path> generation_config;
  std::optional<int64_t> max_length;  // By default, what both the model and the cache allow.
};

// The engine, and the models that a request can name: the one that was opened, and then each adapter over
// it. An adapter has the tokenizer, chat template and defaults that it would have on a server of its own.
class ServedModels {
 public:
  // The engine is not loaded yet.
  ServedModels(const ModelChoices& choices, inference::ModelRunner& runner,
               const inference::EngineConfig& config, int64_t max_sequences);

  inference::Engine& engine() { return engine_; }

  // Any thread may use the rest.
  const std::vector<ServedModel>& all() const { return models_; }
  const ServedModel& base() const { return models_.front(); }

  // Returns the one that the body's "model" names, or the base if it names none. Throws an ApiError.
  const ServedModel& choose(const Body& body) const;

  // As /v1/models shows it.
  Json describe(const ServedModel& model) const;

 private:
  std::deque<data::Encoder> encoders_;  // The base's comes first.
  inference::Engine engine_;
  std::vector<ServedModel> models_;
};

}  // namespace shoal::serve
