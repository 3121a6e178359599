#pragma once

#include <cstdint>

namespace shoal::data {

// The rows that --eval-split holds out. They look random but depend on the two counts alone, so runs with
// other seeds, models or ranks are evaluated on the same rows, and a larger split contains a smaller one.
class EvalSplit {
 public:
  // `size` is a number of rows, or below 1 their share of all.
  EvalSplit(int64_t rows, double size);

  bool holds(int64_t row) const;

 private:
  uint64_t highest_ticket_;
};

}  // namespace shoal::data
