#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shoal/model/fields.h"
#include "shoal/ops/rotary.h"

namespace shoal::model {

// The angles of rotary position embedding, under every scaling that transformers has.
class Rope {
 public:
  // Reads config.json in the spelling of transformers 4 or 5.
  Rope(const Fields& config, int64_t head_size);

  // Positions restart with each sequence. Where a scaling depends on length, it is the sequence's own, so
  // that its neighbours in the batch do not matter.
  ops::Rotation rotation(std::span<const int64_t> offsets) const;

  struct Scaling {
    std::function<double(int64_t pair, int64_t length)> frequency;
    double amplitude = 1;
  };

 private:
  int64_t pairs_;
  Scaling scaling_;
};

}  // namespace shoal::model
