#pragma once

#include <span>

// What a sampler needs of one row of logits. Each runs on the calling thread.
namespace shoal::kernels {

// At least the lowest finite number.
float largest_of(std::span<const float> logits);

// Writes e^((logit - largest) / temperature) and returns the sum. `weights` may be `logits` itself.
double softmax_weights(std::span<const float> logits, float largest, float temperature,
                       std::span<float> weights);

}  // namespace shoal::kernels
