#pragma once

#include <span>

#include "shoal/backend/kernels/common/array.h"
#include "shoal/backend/kernels/common/sequence_state.h"

// The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"). Each value head has a state S
// of [key_dim, value_dim]. For a token with query q, key k, value v, log decay g and learning rate β:
//   S ← e^g S,   u = β (v − Sᵀk),   S ← S + k uᵀ,   output = Sᵀq.
// Before that, q and k are scaled to unit length, and q is divided by √key_dim.
namespace shoal::kernels {

// Added to the squared lengths of queries and keys.
inline constexpr float kUnitLengthEpsilon = 1e-6F;

// A smaller decay becomes 0, which keeps slow subnormal numbers out of the products.
inline constexpr float kSmallestDecay = 1e-20F;

// The layout of a token's row: all the queries, then all the keys, then all the values. A key head has one
// query and one key, and serves consecutive value heads.
struct DeltaHeads {
  int64_t key_heads = 0, value_heads = 0;
  int64_t key_dim = 0, value_dim = 0;

  int64_t group() const { return value_heads / key_heads; }
  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  int64_t row_width() const { return 2 * key_width() + value_width(); }
  int64_t state_size() const { return value_width() * key_dim; }

  // The first columns of what one value head reads.
  int64_t query_of(int64_t head) const { return head / group() * key_dim; }
  int64_t key_of(int64_t head) const { return key_width() + query_of(head); }
  int64_t value_of(int64_t head) const { return 2 * key_width() + head * value_dim; }
};

// The chunked form, for training. Every sequence starts from a state of zeros.
struct ChunkedDeltaRule {
  // Forward saves the state after every so many tokens of a sequence, and backward recomputes the others.
  static constexpr int64_t kSavedEvery = 256;

  DeltaHeads heads;
  std::span<const SequenceState> sequences;
  Matrix qkv;              // [tokens, row_width]
  Matrix log_decay, beta;  // fp32 [tokens, value_heads]
  float* saved_states;     // [tokens / kSavedEvery, state_size]
};

// `out` is [tokens, value_width].
void chunked_delta_rule(const ChunkedDeltaRule& rule, const Matrix& out);

// The gradients of queries and keys have a separate copy for each value head, so that heads can run in
// parallel. The caller sums the copies of each key head.
struct DeltaRuleGradients {
  Matrix out, queries, keys, values, log_decay, beta;
};

void chunked_delta_rule_backward(const ChunkedDeltaRule& rule, const DeltaRuleGradients& gradients);

// The recurrent form, for generation. Everything is fp32. It computes β = sigmoid(b) and
// g = −exp(a_log) softplus(a + dt_bias) itself, since ATen would round them differently at the end of a
// batch.
struct RecurrentDeltaRule {
  DeltaHeads heads;
  // A state has state_size values, in an order of the kernel's own.
  std::span<const SequenceState> sequences;
  Matrix qkv;
  Matrix a, b;  // [tokens, value_heads]
  const float* a_log;
  const float* dt_bias;
};

// A token's result does not depend on how its sequence is divided among calls.
void recurrent_delta_rule(const RecurrentDeltaRule& rule, const Matrix& out);

}  // namespace shoal::kernels
