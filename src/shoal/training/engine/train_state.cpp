#include "shoal/training/engine/train_state.h"

#include "shoal/core/log.h"

namespace shoal::engine {

Json Progress::to_json() const {
  return {{"step", steps}, {"applied_steps", applied_steps()}, {"samples", samples}};
}

Progress Progress::from_json(const Json& progress) {
  const int64_t steps = progress.at("step"), applied = progress.at("applied_steps");
  return {steps, steps - applied, progress.value("samples", int64_t{0})};
}

TrainState::TrainState(const config::TrainSettings& settings, int data_ranks)
    : micro_batch(settings.micro_batch),
      grad_accum(settings.grad_accum),
      data_ranks(data_ranks),
      dtype(settings.dtype),
      scaler(settings.loss_scale) {}

void TrainState::count_step(int64_t rows) {
  ++steps;
  samples += rows;
  if (!last_update.applied) ++skipped_steps;
}

void TrainState::count_micro_batch(bool at_boundary) {
  ++micro_steps;
  if (at_boundary) return count_step(batch_size());
  last_update.applied = false;
}

void TrainState::resume(const Progress& progress) {
  static_cast<Progress&>(*this) = progress;
  micro_steps = steps * grad_accum;
}

void TrainState::warn_if_non_finite(std::string_view step) const {
  if (!last_update.non_finite) return;
  const bool is_scaled = dtype == DType::Fp16 || scaler.scales_loss();
  log_warning("skipping ", step, ": the gradient of ", *last_update.non_finite, " is not finite",
              is_scaled ? concat(" at loss scale ", last_update.loss_scale) : "");
}

void TrainState::refuse_endless_skips() const {
  scaler.refuse_endless_skips(last_update.non_finite.value_or(""), dtype);
}

}  // namespace shoal::engine
