#pragma once

#include "shoal/backend/kernels/cpu/delta_rule.h"
#include "shoal/backend/ops/recurrent_states.h"

// The gated delta rule, which kernels/cpu/delta_rule.h defines. It computes in fp32, and its result is
// [tokens, value heads x value_dim].
namespace shoal::ops {

using kernels::DeltaHeads;

// The learning rate is β = sigmoid(b), and the log decay is g = −exp(a_log) softplus(a + dt_bias).
struct DeltaRule {
  DeltaHeads heads;
  at::Tensor qkv;             // [tokens, heads.row_width()]
  at::Tensor a, b;            // [tokens, value heads]
  at::Tensor a_log, dt_bias;  // fp32 [value heads]
};

// The length of a chunk in the plain form.
inline constexpr int64_t kPlainDeltaChunk = 64;

// For training, and differentiable. `offsets` has each sequence's first token, then the token count.
at::Tensor gated_delta_rule(const DeltaRule& rule, const std::vector<int64_t>& offsets);

// For generation, in fp32. A state has heads.state_size() values. On the CPU, a token's result does not
// depend on the chunking, the other sequences or the thread count.
at::Tensor gated_delta_rule(const DeltaRule& rule, const RecurrentStates& states);

}  // namespace shoal::ops
