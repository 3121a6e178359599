#pragma once

#include "shoal/backend/ops/recurrent_states.h"

// A causal depthwise convolution over the tokens of x [tokens, channels], followed by SiLU. The weight is
// fp32 [channels, taps], and its last tap meets the current token.
namespace shoal::ops {

// For training, and differentiable. `offsets` has each sequence's first token, then the token count.
at::Tensor causal_conv(const at::Tensor& x, const at::Tensor& weight, const std::vector<int64_t>& offsets);

// For generation, in fp32. A state is the last taps - 1 rows of x. On the CPU, a token's result does not
// depend on the chunking, the other sequences or the thread count.
at::Tensor causal_conv(const at::Tensor& x, const at::Tensor& weight, const RecurrentStates& states);

}  // namespace shoal::ops
