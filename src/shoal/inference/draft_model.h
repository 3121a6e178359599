#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/inference/draft_plan.h"
#include "shoal/inference/reply.h"
#include "shoal/inference/scheduler.h"

namespace shoal::inference {

// A sequence that the main model is about to decode.
struct Decoding {
  RequestId request;
  std::span<const int32_t> tokens;
  int64_t tokens_left;    // The most that its reply may still gain.
  std::string_view salt;  // As in CachedSequence.
  const Reply* reply;     // A draft model's guesses are sampled with its settings and random numbers.
};

// A smaller model that guesses the main one's next tokens. It has a cache of its own, and reads a sequence
// only once it is asked for a guess. So it costs nothing while its guesses are not worth their time.
class DraftModel {
 public:
  struct Guess {
    int32_t token;
    double probability;  // In the draft model's own opinion.
  };

  DraftModel(std::shared_ptr<ModelRunner> runner, const Limits& limits, const ModelInfo& main_model);

  void load() { runner_->load(limits_.cache); }

  // Frees the cache of all other sequences.
  void keep_only(const std::set<RequestId>& requests);

  // Call it after each pass of the main model. It drops the guesses that were wrong, and returns how many
  // tokens are still to be read. It returns nothing if the sequence does not fit the cache or the context.
  std::optional<int64_t> follow(const Decoding& decoding);

  // Runs one pass, which adds a guess to each of these followed sequences. One gets none if it has more
  // tokens to read than a pass takes, or if it has run out of room.
  std::vector<std::optional<Guess>> guess(std::span<const Decoding> batch, const PassCosts& main_costs);

  // The time of a pass, in the units of the main model's PassCosts::relative.
  double cost(int64_t rows) const { return cost_ratio_ * costs_.relative(rows); }

  int64_t cache_bytes() const { return runner_->info().bytes_of(cache_.in_use()); }

 private:
  // Its tokens end with the guesses.
  struct Sequence : CachedSequence {
    int64_t known = 0;     // The tokens before the guesses.
    int64_t computed = 0;  // If any guess is in the cache, the position after the last such.
  };

  bool add_chunk(Sequence& sequence, ModelInput& input);
  std::optional<Guess> choose(const Decoding& decoding, std::span<const float> logits);
  void record_cost(const ModelInput& input, double seconds, const PassCosts& main_costs);

  std::shared_ptr<ModelRunner> runner_;
  Limits limits_;
  int64_t main_vocabulary_size_;
  int64_t longest_;  // Beyond this length, its RoPE changes or its context ends.
  CacheManager cache_;
  std::map<RequestId, Sequence> sequences_;
  PassCosts costs_;
  double cost_ratio_;  // Of its pass with one row to the main model's.
  int64_t timed_passes_ = 0;
};

}  // namespace shoal::inference
