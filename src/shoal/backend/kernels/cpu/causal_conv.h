#pragma once

#include <span>

#include "shoal/backend/kernels/common/array.h"
#include "shoal/backend/kernels/common/sequence_state.h"

namespace shoal::kernels {

// A causal depthwise convolution over tokens, followed by SiLU.
struct CausalConv {
  Matrix x;             // [tokens, channels]
  const float* weight;  // [channels, taps]. The last tap meets the current token.
  int64_t taps;
};

// A state is the last taps - 1 rows of x. A token's result does not depend on how its sequence is divided
// among calls.
void causal_conv(const CausalConv& conv, std::span<const SequenceState> sequences, const Matrix& out);

// For sequences that start from zeros. Both gradients are overwritten.
void causal_conv_backward(const CausalConv& conv, std::span<const SequenceState> sequences,
                          const Matrix& out_gradient, const Matrix& x_gradient, float* weight_gradient);

}  // namespace shoal::kernels
