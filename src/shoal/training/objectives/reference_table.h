#pragma once

#include <unordered_map>

#include "shoal/training/objectives/row_scorer.h"

namespace shoal::objectives {

// The reference model's log-probabilities for the pairings of one data set. Each is computed once, and all
// ranks hold all of them. Checkpoints keep them, since another batch would round them differently.
class ReferenceTable {
 public:
  // Saved values are used again only by a table with the same tokens, dtype and quantization.
  explicit ReferenceTable(const RowScorer& scorer);

  bool has(Pairing pairing) const { return values_.contains(key_of(pairing)); }
  const PerCompletion& at(Pairing pairing) const { return values_.at(key_of(pairing)); }

  // Returns each list without the pairings that the table or an earlier list has.
  std::vector<Pairings> missing(std::vector<Pairings> lists) const;

  void add(const Pairings& pairings, std::span<const PerCompletion> log_probs);

  void save(const fs::path& file) const;

  // A checkpoint need not have the file, as when evaluation is new to the run.
  void load(const fs::path& file);

 private:
  int64_t key_of(Pairing pairing) const { return pairing.prompt * rows_ + pairing.completions; }

  int64_t rows_;
  std::string identity_;
  std::unordered_map<int64_t, PerCompletion> values_;
};

}  // namespace shoal::objectives
