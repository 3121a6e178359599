#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shoal::data {

// Chooses the rows of each optimizer step, like a PyTorch batch sampler. An epoch's permutation depends only
// on the seed, the epoch and the number of rows. Without a seed, rows come in file order.
class BatchOrder {
 public:
  // The state that a checkpoint saves. It stays valid when rows_per_step changes.
  struct Position {
    int64_t epoch = 0;
    int64_t row = 0;  // The number of rows already used in this epoch.
  };

  BatchOrder(int64_t rows, int64_t rows_per_step, std::optional<uint64_t> shuffle_seed);

  int64_t steps_per_epoch() const;

  // Returns the next step's rows and advances `position`. An epoch's last batch may be short.
  std::vector<int64_t> next(Position& position);

 private:
  void shuffle(int64_t epoch);

  int64_t rows_;
  int64_t rows_per_step_;
  std::optional<uint64_t> shuffle_seed_;
  std::optional<int64_t> shuffled_epoch_;
  std::vector<int64_t> permutation_;
};

// Whether --eval-split holds out each row. `size` is a number of rows or, below 1, a fraction of them. The
// choice is pseudo-random but depends only on the two counts, so every seed, model and layout is evaluated on
// the same rows, and a larger split contains a smaller one.
std::vector<bool> split_for_evaluation(int64_t rows, double size);

}  // namespace shoal::data
