#pragma once

#include <cstdint>

#include "shoal/core/json.h"
#include "shoal/io/config/settings.h"

namespace shoal::optim {

// The factor by which fp16 training multiplies the loss, so that small gradients survive. In any dtype,
// it also knows when skipping steps has stopped helping.
class LossScaler {
 public:
  // All that a checkpoint must hold.
  struct State {
    double scale = 1;
    int64_t hysteresis_left = 0;
    int64_t clean_steps = 0;     // Since the last overflow.
    int64_t hopeless_skips = 0;  // Overflows in a row, with no lower scale left to try.

    // As a manifest's `progress` has it, beside other keys.
    Json to_json() const;
    static State from_json(const Json& progress);
  };

  explicit LossScaler(const config::LossScaleSettings& settings);

  double scale() const { return state_.scale; }
  bool scales_loss() const { return settings_.dynamic || settings_.initial_scale != 1; }

  // Call once a step, after the step's gradients have been unscaled.
  void update(bool overflowed);

  // Throws after too many hopeless skips. `parameter` had the last bad gradient.
  void refuse_endless_skips(std::string_view parameter, DType dtype) const;

  const State& state() const { return state_; }

  // A fixed scale takes only the skips, since the run that saved it may have had another precision.
  void restore(const State& state);

 private:
  config::LossScaleSettings settings_;
  State state_;
};

}  // namespace shoal::optim
