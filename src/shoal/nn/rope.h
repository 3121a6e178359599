#pragma once

#include <functional>
#include <optional>
#include <span>

#include "shoal/backend/ops/rotary.h"
#include "shoal/core/layout/range.h"
#include "shoal/nn/fields.h"

namespace shoal::nn {

// The tokens that one sequence brings to a pass.
struct Stretch {
  layout::Range positions;
  int64_t length;  // Of the sequence, as far as it is known.
};

// How a family reads RoPE's settings.
struct RopeTraits {
  double theta = 1e4;
  std::optional<double> rotated_share;  // Its default, if a part of each head may stay unturned.
  bool old_longrope_names = false;      // "su" and "yarn" mean longrope.
};

// The angles of rotary position embedding, under every scaling that transformers has.
class Rope {
 public:
  struct Scaling {
    std::function<double(int64_t pair, int64_t length)> frequency;
    double amplitude = 1;
    std::optional<int64_t> changes_after;  // The length beyond which the frequencies depend on it.
    bool restarts = false;                 // They change only there, so the earlier keys are worth redoing.
  };

  // Reads config.json in the spelling of transformers 4 or 5.
  Rope(const Fields& config, int64_t head_dim, int64_t max_positions, const RopeTraits& traits);

  int64_t pairs() const { return pairs_; }
  const Scaling& scaling() const { return scaling_; }

  // Where a scaling depends on length, it is the sequence's own, so that its neighbours do not matter.
  ops::Rotation rotation(std::span<const Stretch> stretches) const;

 private:
  int64_t head_dim_;
  int64_t pairs_;
  Scaling scaling_;
};

}  // namespace shoal::nn
