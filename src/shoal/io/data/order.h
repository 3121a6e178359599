#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shoal::data {

// Which rows each step takes. Each epoch has its own permutation, which depends on the seed, the epoch and
// the number of rows alone; without a seed, rows come in file order.
class BatchOrder {
 public:
  // All that a checkpoint needs. It stays valid when rows_per_step changes.
  struct Position {
    int64_t epoch = 0;
    int64_t row = 0;  // How many of the epoch's rows are taken.
  };

  BatchOrder(int64_t rows, int64_t rows_per_step, std::optional<uint64_t> shuffle_seed);

  int64_t steps_per_epoch() const;

  // The next step's rows. An epoch ends with a short batch if need be, and leaves `position` at the start of
  // the next.
  std::vector<int64_t> next(Position& position);

 private:
  void shuffle(int64_t epoch);

  int64_t rows_;
  int64_t rows_per_step_;
  std::optional<uint64_t> shuffle_seed_;
  std::optional<int64_t> shuffled_epoch_;
  std::vector<int64_t> permutation_;
};

}  // namespace shoal::data
