#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/optim/optimizer.h"
#include "shoal/zero/sharded_model.h"

// The optimizer step, for every stage, precision and rule: survey_gradients, then finish_step. Both are
// collective.
namespace shoal::zero {

// The same on every rank.
struct GradientSurvey {
  double norm = 0;                        // Over all trainable parameters, without the loss scale.
  std::optional<std::string> non_finite;  // The last parameter whose gradient has an infinity or NaN.
  std::vector<Piece*> used;  // Those to which some rank gave a gradient. The rest are left alone.
  float gradient_scale = 1;  // Unscales and clips.
};

// A `max_norm` of 0 turns clipping off.
GradientSurvey survey_gradients(ShardedModel& model, double loss_scale, double max_norm);

// Updates the used parameters, unless a gradient is not finite. Either way the gradients are then discarded.
void finish_step(ShardedModel& model, const GradientSurvey& survey, const optim::Optimizer& optimizer,
                 const optim::Schedule::Values& now);

// The name of a trainable parameter with a weight that is not finite, or too large to square. Collective.
std::optional<std::string> find_diverged(const ShardedModel& model);

}  // namespace shoal::zero
