#pragma once

#include <functional>

#include "shoal/infer/engine.h"
#include "shoal/infer/limits.h"

namespace shoal::infer {

// MII's pipeline: an engine whose ranks all run one script, and meet only for its calls. Rank 0 does the
// deciding, and every rank gets its result or its error.
class Pipeline {
 public:
  struct Options {
    model::PredictorOptions model;
    std::optional<fs::path> tokenizer_folder;  // By default, the model's.
    std::optional<int64_t> max_length;         // Of a prompt and its reply, where a call gives no length.
    LimitChoices limits;
    int threads;
    int neighbours;  // The ranks on this host.
  };

  // Collective. Loads the model.
  Pipeline(const Options& options, std::shared_ptr<comm::Communicator> world);

  // Collective, and only rank 0's arguments count. `parameters` are MII's, and the result is a list of its
  // responses. Rank 0 calls `between_passes`, which may throw to give up; the pipeline stays usable.
  Json generate(const std::vector<std::string>& prompts, const Json& parameters,
                const std::function<void()>& between_passes);

 private:
  Json on_first_rank(const std::function<Json()>& work);
  Json answer(const std::vector<std::string>& prompts, const Json& parameters,
              const std::function<void()>& between_passes);

  std::shared_ptr<comm::Communicator> world_;
  std::optional<int64_t> max_length_;
  model::Predictor predictor_;
  std::optional<Engine> engine_;  // Rank 0's.
};

}  // namespace shoal::infer
