#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "shoal/inference/acceptance.h"
#include "shoal/inference/draft_model.h"
#include "shoal/inference/engine_config.h"
#include "shoal/inference/prompt_lookup.h"

namespace shoal::inference {

// Proposes the tokens that a pass verifies in speculative decoding. They come from prompt lookup, or from a
// draft model where that promises more, and only as many as are expected to raise the tokens a second.
// Drafts decide how fast a reply comes, and never what it is.
class Drafter {
 public:
  Drafter(const Speculation& speculation, const ModelInfo& main_model);
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;

  void load();

  // Returns a draft, perhaps empty, for each sequence of a pass that only decodes. Together they have at most
  // `room` tokens. It forgets every sequence that is not in the pass.
  std::vector<std::vector<int32_t>> propose(std::span<const Decoding> batch, int64_t room);

  // Call it after that pass.
  void record_pass(int64_t sequences, int64_t rows, int64_t accepted, double seconds);

  int64_t cache_bytes() const { return model_ ? model_->cache_bytes() : 0; }

 private:
  struct Sequence {
    PromptLookup lookup;
    Acceptance acceptance;
    int64_t first_length;                    // When it began to decode.
    std::vector<DraftModel::Guess> guesses;  // For the tokens after those that `lookup` has read.
  };

  // A sequence for which the draft model may guess.
  struct Candidate {
    size_t index;    // In the batch.
    int64_t unread;  // See DraftModel::follow.
  };

  bool is_plain_pass_due();
  void forget_others(std::span<const Decoding> batch);
  Sequence& learn_from(const Decoding& decoding, int64_t sequences);
  int64_t longest_draft(const Decoding& decoding) const;
  Draft look_up(const Decoding& decoding, const Sequence& sequence) const;

  double draft_with_model(std::span<const Decoding> batch, int64_t room, std::vector<Draft>& drafts);
  std::vector<Candidate> find_candidates(std::span<const Decoding> batch, std::span<const Draft> drafts);
  double cost_of_catching_up(std::span<const Decoding> batch, std::span<const Candidate> candidates) const;
  DraftPlan plan_further_guesses(std::span<const Decoding> batch, std::span<const Candidate> candidates,
                                 std::vector<Draft> drafts, int64_t room, double spent) const;
  void add_guesses(std::span<const Decoding> batch, std::vector<Candidate>& candidates,
                   std::vector<Draft>& drafts);
  void probe(std::span<const Decoding> batch, std::span<const Candidate> candidates);

  std::optional<int64_t> fixed_length_;
  std::optional<DraftModel> model_;
  PassCosts costs_;
  Acceptance acceptance_;
  std::map<RequestId, Sequence> sequences_;
  double rejected_ = 0;  // Rows for each sequence, since the last pass without drafts.
  double most_rejected_ = 0.5;
  double probe_allowance_ = 0;  // In the units of PassCosts::relative, as are all times here.
};

}  // namespace shoal::inference
