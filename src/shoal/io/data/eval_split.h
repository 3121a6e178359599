#pragma once

#include <cstdint>

namespace shoal::data {

// Picks the rows that --eval-split holds out. The choice is pseudo-random but depends only on the two counts,
// so every seed, model and layout is evaluated on the same rows, and a larger split contains a smaller one.
class EvalSplit {
 public:
  // `size` is a number of rows or, below 1, a fraction of them.
  EvalSplit(int64_t rows, double size);

  bool holds(int64_t row) const;

 private:
  uint64_t highest_ticket_;
};

}  // namespace shoal::data
