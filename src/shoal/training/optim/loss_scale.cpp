#include "shoal/training/optim/loss_scale.h"

#include <algorithm>

#include "shoal/core/error.h"

namespace shoal::optim {

Json LossScaler::State::to_json() const {
  return {{"loss_scale", scale},
          {"hysteresis_left", hysteresis_left},
          {"clean_steps", clean_steps},
          {"hopeless_skips", hopeless_skips}};
}

LossScaler::State LossScaler::State::from_json(const Json& progress) {
  return {.scale = progress.at("loss_scale"),
          .hysteresis_left = progress.at("hysteresis_left"),
          .clean_steps = progress.at("clean_steps"),
          .hopeless_skips = progress.value("hopeless_skips", int64_t{0})};
}

LossScaler::LossScaler(const config::LossScaleSettings& settings)
    : settings_(settings), state_{.scale = settings.initial_scale, .hysteresis_left = settings.hysteresis} {}

void LossScaler::update(bool overflowed) {
  const bool at_floor = !settings_.dynamic || state_.scale <= settings_.min_scale;
  state_.hopeless_skips = overflowed && at_floor ? state_.hopeless_skips + 1 : 0;
  if (!settings_.dynamic) return;
  if (overflowed) {
    if (state_.hysteresis_left > 1) {
      --state_.hysteresis_left;
    } else {
      state_.scale = std::max(state_.scale / 2, settings_.min_scale);
    }
    state_.clean_steps = 0;
    return;
  }
  // As in DeepSpeed, the step that doubles the scale is the first after a whole window.
  const bool window_passed = state_.clean_steps > 0 && state_.clean_steps % settings_.window == 0;
  if (window_passed) state_.scale *= 2;
  if (window_passed || settings_.consecutive_hysteresis) state_.hysteresis_left = settings_.hysteresis;
  ++state_.clean_steps;
}

void LossScaler::restore(const State& state) {
  if (settings_.dynamic) state_ = state;
  state_.hopeless_skips = state.hopeless_skips;
}

void LossScaler::refuse_endless_skips(std::string_view parameter, DType dtype) const {
  constexpr int64_t kTooMany = 5;
  ensure(state_.hopeless_skips < kTooMany, state_.hopeless_skips,
         " steps in a row had a non-finite gradient, the last in ", parameter,
         ", and there is no lower loss scale to try. Lower the learning rate, ",
         dtype == DType::Fp16 ? "train in bf16, " : "", "or check the weights for NaN");
}

}  // namespace shoal::optim
