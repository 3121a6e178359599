#pragma once

#include <functional>

#include "shoal/inference/engine.h"
#include "shoal/inference/limits.h"
#include "shoal/io/data/encoder.h"

namespace shoal::inference {

// The engine behind mii.pipeline and shoal::Generator, whose ranks all run the user's program and synchronize
// only inside these calls. Rank 0 schedules and samples, and every rank gets its result or its error.
class Pipeline {
 public:
  struct Options {
    std::string model;
    std::optional<std::string> dtype, quantize;  // As the flags spell them.
    std::optional<fs::path> tokenizer_folder;    // By default, the model's.
    std::optional<fs::path> generation_config;   // Its keys override the model's.
    std::optional<int64_t> max_length;           // Prompt plus reply, for calls that give no length.
    LimitChoices limits;
    SpeculationChoices speculation;
  };

  struct Call {
    std::vector<Json> prompts;  // As the rows of a file of prompts.
    GenerationOptions options;  // Checked.
    bool return_full_text = false;
    bool skip_special_tokens = false;
    std::optional<Json> json_schema;
  };

  // Collective. Loads the model.
  Pipeline(const Options& options, std::shared_ptr<comm::Communicator> world);

  // Collective. Returns a list of MII's responses. Only rank 0 calls the two functions. Either may throw to
  // abandon the call, and the pipeline stays usable.
  Json generate(const std::function<Call()>& describe, const std::function<void()>& between_passes);

 private:
  Json on_first_rank(const std::function<Json()>& work);
  Json answer(Call call, const std::function<void()>& between_passes);

  std::shared_ptr<comm::Communicator> world_;
  std::optional<int64_t> max_length_;
  ModelRunner runner_;
  data::Encoder encoder_;
  std::optional<Engine> engine_;  // Rank 0's.
};

}  // namespace shoal::inference
