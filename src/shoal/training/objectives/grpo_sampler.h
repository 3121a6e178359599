#pragma once

#include <functional>
#include <memory>

#include "shoal/inference/rollouts.h"
#include "shoal/io/data/dataset.h"
#include "shoal/io/text/tokenizer.h"
#include "shoal/models/model.h"
#include "shoal/training/engine/train_engine.h"
#include "shoal/training/rewards/rewards.h"

namespace shoal::objectives {

struct SamplingOptions {
  int64_t generations;
  int64_t max_new_tokens;
  float temperature;
  uint64_t seed;
  DType dtype;                             // That of training.
  std::function<bool()> stop_requested;    // Whether this rank has had a stop signal.
  std::function<void()> obey_stop_signal;  // Collective. Throws an engine::Interruption if any rank has.
};

// One prompt's samples.
struct ScoredGroup : inference::RolloutGroup {
  std::vector<double> rewards;
};

// Samples and scores completions with the present weights of a model in training. The prompts are dealt to
// the data-parallel ranks, and every rank gets all the results.
class GrpoSampler {
 public:
  // Where this rank spent the last call.
  struct Seconds {
    double refresh = 0;  // Packing the weights.
    double sampling = 0;
    double reward = 0;
  };

  // What it refers to must outlive it. Only rank 0 calls `reward`. A `reference`, which must be packed, gives
  // the rollouts their reference_logprobs.
  GrpoSampler(models::Model& model, engine::TrainEngine& engine, const data::Dataset& data,
              const rewards::Reward& reward, SamplingOptions options,
              std::unique_ptr<const models::Model> reference);

  // Collective. Returns a group for each row. A stop signal or a reward's failure is an engine::Interruption.
  std::vector<ScoredGroup> sample(std::span<const int64_t> rows, bool training);

  const models::Model& model() const { return model_; }
  const SamplingOptions& options() const { return options_; }
  const Seconds& seconds() const { return seconds_; }
  bool has_reference() const { return reference_ != nullptr; }
  bool is_truncated(const inference::Rollout& rollout) const;

  // Without special tokens.
  std::string text_of(std::vector<int32_t> tokens) const;

 private:
  void refresh_weights();
  void sample_own_share(std::span<ScoredGroup> groups);
  void share_rollouts(std::span<ScoredGroup> groups) const;
  void score(std::span<const int64_t> rows, std::span<ScoredGroup> groups) const;
  std::vector<double> rewards_of(std::span<const int64_t> rows, std::span<const ScoredGroup> groups) const;

  models::Model& model_;
  engine::TrainEngine& engine_;
  const data::Dataset& data_;
  const rewards::Reward& reward_;
  SamplingOptions options_;
  std::unique_ptr<const models::Model> reference_;
  text::Tokenizer tokenizer_;
  inference::RolloutOptions rollout_options_;
  Seconds seconds_;
};

}  // namespace shoal::objectives
