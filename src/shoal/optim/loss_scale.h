#pragma once

#include <cstdint>

#include "shoal/config/settings.h"

namespace shoal::optim {

// The factor by which fp16 training multiplies the loss, so that small gradients survive.
class LossScaler {
 public:
  // All that a checkpoint must hold.
  struct State {
    double scale = 1;
    int64_t hysteresis_left = 0;
    int64_t clean_steps = 0;  // Since the last overflow.
  };

  explicit LossScaler(const config::LossScaleSettings& settings);

  double scale() const { return state_.scale; }

  // Call once a step, after the step's gradients have been unscaled.
  void update(bool overflowed);

  // True when skipping steps can no longer cure an overflow: the scale is fixed, or at its lowest.
  bool at_floor() const;

  const State& state() const { return state_; }

  // A fixed scale ignores the state, since the run that saved it may have had another precision.
  void restore(const State& state);

 private:
  config::LossScaleSettings settings_;
  State state_;
};

// Throws after too many steps in a row were skipped at_floor(). `parameter` had the last bad gradient.
void refuse_endless_skips(int64_t skips, std::string_view parameter, DType dtype);

}  // namespace shoal::optim
