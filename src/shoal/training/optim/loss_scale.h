#pragma once

#include <cstdint>

#include "shoal/core/json.h"
#include "shoal/io/config/settings.h"

namespace shoal::optim {

// Keeps the factor by which fp16 training multiplies the loss, so that small gradients do not underflow. In
// any dtype, it also notices when skipping steps has stopped helping.
class LossScaler {
 public:
  // What a checkpoint saves.
  struct State {
    double scale = 1;
    int64_t hysteresis_left = 0;
    int64_t clean_steps = 0;     // Steps since the last overflow.
    int64_t hopeless_skips = 0;  // Overflows in a row, with no lower scale left to try.

    // These convert to and from a manifest's `progress`, which has other keys too.
    Json to_json() const;
    static State from_json(const Json& progress);
  };

  explicit LossScaler(const config::LossScaleSettings& settings);

  double scale() const { return state_.scale; }
  bool scales_loss() const { return settings_.dynamic || settings_.initial_scale != 1; }

  // Call once a step, after the step's gradients have been unscaled.
  void update(bool overflowed);

  // Throws after five overflows in a row at the lowest scale. `parameter` had the last bad gradient.
  void refuse_endless_skips(std::string_view parameter, DType dtype) const;

  const State& state() const { return state_; }

  // With a static scale, only the count of skips is restored, since the run that saved the state may have
  // used another precision.
  void restore(const State& state);

 private:
  config::LossScaleSettings settings_;
  State state_;
};

}  // namespace shoal::optim
