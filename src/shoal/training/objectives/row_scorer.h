#pragma once

#include <array>
#include <functional>

#include "shoal/io/data/dataset.h"
#include "shoal/training/objectives/completions.h"

namespace shoal::objectives {

// One row's prompt with one row's completions. The two rows differ only in KTO's mismatched pairs.
struct Pairing {
  int64_t prompt;
  int64_t completions;
};

using Pairings = std::vector<Pairing>;

// A number for each completion of a pairing: DPO's chosen and rejected reply, or KTO's only one and then 0.
using PerCompletion = std::array<double, 2>;

// Turns rows of DPO or KTO into micro-batches, and finds their completions' log-probabilities.
class RowScorer {
 public:
  // Called after each micro-batch, with how many more pairings are done.
  using Observer = std::function<void(int64_t)>;

  // The dataset must outlive it. A mismatched pair is cut to `seq_len` tokens.
  RowScorer(const PolicyModel& model, const data::Dataset& data, int64_t seq_len)
      : model_(model), data_(data), seq_len_(seq_len) {}

  const data::Dataset& data() const { return data_; }
  int64_t seq_len() const { return seq_len_; }
  const nn::Decoder& decoder() const { return model_.decoder; }
  engine::TrainEngine& engine() const { return model_.engine; }

  // This rank's positions in `pairings` for each micro-batch; see TrainEngine::split_rows.
  std::vector<std::vector<int64_t>> split(const Pairings& pairings) const;

  // The micro-batch of the pairings at those positions. The scorer must outlive it.
  Completions micro_batch(const Pairings& pairings, std::span<const int64_t> positions,
                          bool uses_adapter = true) const;

  // Adds up a micro-batch's log-probabilities of tokens, for each of its pairings.
  std::vector<PerCompletion> sums(const Completions& batch, const at::Tensor& log_probs) const;

  // The reverse: gives each token of the micro-batch its completion's value.
  at::Tensor spread(const Completions& batch, std::span<const PerCompletion> values) const;

  // Collective. Every rank gets the log-probabilities of all the pairings, computed without a graph.
  std::vector<PerCompletion> score(const Pairings& pairings, bool uses_adapter,
                                   const Observer& observe = {}) const;

 private:
  size_t completions_per_row() const { return data_.objective() == data::ObjectiveKind::Dpo ? 2 : 1; }
  CompletionGroup group_of(Pairing pairing) const;

  PolicyModel model_;
  const data::Dataset& data_;
  int64_t seq_len_;
};

}  // namespace shoal::objectives
