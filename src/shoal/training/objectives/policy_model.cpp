#include "shoal/training/objectives/policy_model.h"

namespace shoal::objectives {

nn::Decoder::Forward PolicyModel::forward(const nn::Batch& batch) const {
  return decoder.forward(batch, [this](size_t unit, const ops::Block& block, const at::Tensor& input) {
    engine.coordinator().pre_forward(unit);
    // Recomputing inside the unit reuses the gather that backward needs anyway.
    at::Tensor output =
        activation_checkpointing
            ? ops::recompute_in_backward(block, input, zero::trains(engine.model().units()[unit]))
            : block(input);
    engine.coordinator().post_forward(unit);
    return output;
  });
}

}  // namespace shoal::objectives
