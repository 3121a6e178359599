#include "shoal/training/objectives/policy_model.h"

namespace shoal::objectives {

nn::Decoder::Forward PolicyModel::forward(const nn::Batch& batch) const {
  return decoder.forward(batch, [this](size_t unit, const ops::Block& block, const at::Tensor& input) {
    engine.coordinator().enter(unit);
    // Recomputing inside the unit reuses the gather that backward needs anyway.
    at::Tensor output =
        activation_checkpointing
            ? ops::recompute_in_backward(block, input, zero::trains(engine.model().units()[unit]))
            : block(input);
    engine.coordinator().leave(unit);
    return output;
  });
}

}  // namespace shoal::objectives
