// The columns of a head's state never mix. So the state is stored in strips of a few vectors' width, and one
// strip stays in the L1 cache while a block of tokens passes over it.
#include <algorithm>
#include <array>
#include <cmath>

#include "shoal/backend/kernels/cpu/delta_rule.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/delta_rule_recurrent.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockTokens = 64;
constexpr int64_t kStripVectors = 2;

// What one head needs of one token. The query and the key are left as they are, and their factors applied to
// the sums instead.
struct Token {
  const float *query, *key, *value;
  float* out;
  float query_factor, key_factor, decay, beta;
};

Token read_token(const RecurrentDeltaRule& rule, int64_t head, int64_t index, const Matrix& out) {
  const DeltaHeads& heads = rule.heads;
  const auto squared_length = [&](int64_t column) HWY_ATTR {
    return dot(rule.qkv.at(index, column), rule.qkv.at(index, column), heads.key_dim) + kUnitLengthEpsilon;
  };
  const float* row = row_of(rule.qkv, index);
  const float step = row_of(rule.a, index)[head] + rule.dt_bias[head];
  const float softplus = std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)));
  const float decay = std::exp(-std::exp(rule.a_log[head]) * softplus);
  return {.query = row + heads.query_of(head),
          .key = row + heads.key_of(head),
          .value = row + heads.value_of(head),
          .out = row_of(out, index) + head * heads.value_dim,
          .query_factor = 1 / std::sqrt(squared_length(heads.query_of(head)) * heads.key_dim),
          .key_factor = 1 / std::sqrt(squared_length(heads.key_of(head))),
          .decay = decay < kSmallestDecay ? 0 : decay,
          .beta = 1 / (1 + std::exp(-row_of(rule.b, index)[head]))};
}

// Runs the tokens over the strip that starts at `column`. One pass over the strip updates it for a token, and
// multiplies it by that token's query and by the next token's key. The first key gets a pass of its own, with
// the same order of sums, so it does not matter where a block starts.
template <int64_t kVectors, typename D>
HWY_NOINLINE void run_strip(D d, std::span<const Token> tokens, int64_t key_dim, int64_t column,
                            const float* from, float* to) {
  constexpr int64_t kStep = hn::MaxLanes(D()), kWidth = kVectors * kStep;
  const auto each = [](const auto& body) HWY_ATTR {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) body(v);
  };
  from += column * key_dim;
  to += column * key_dim;
  hn::Vec<D> recalled[kVectors], update[kVectors], output[kVectors];
  each([&](int64_t v) HWY_ATTR { recalled[v] = hn::Zero(d); });
  for (int64_t i = 0; i < key_dim; ++i) {
    const auto key = hn::Set(d, tokens[0].key[i]);
    each([&](int64_t v) HWY_ATTR {
      recalled[v] = hn::MulAdd(key, hn::LoadU(d, from + i * kWidth + v * kStep), recalled[v]);
    });
  }
  for (size_t t = 0; t < tokens.size(); ++t, from = to) {
    const Token token = tokens[t];
    const float* next_key = tokens[std::min(t + 1, tokens.size() - 1)].key;
    const auto decay = hn::Set(d, token.decay);
    each([&](int64_t v) HWY_ATTR {
      const auto value = hn::LoadU(d, token.value + column + v * kStep);
      const auto error = hn::NegMulAdd(hn::Set(d, token.decay * token.key_factor), recalled[v], value);
      update[v] = hn::Mul(error, hn::Set(d, token.beta * token.key_factor));
      recalled[v] = output[v] = hn::Zero(d);
    });
#pragma GCC unroll 4
    for (int64_t i = 0; i < key_dim; ++i) {
      const auto key = hn::Set(d, token.key[i]), query = hn::Set(d, token.query[i]);
      const auto next = hn::Set(d, next_key[i]);
      each([&](int64_t v) HWY_ATTR {
        const auto state =
            hn::MulAdd(key, update[v], hn::Mul(decay, hn::LoadU(d, from + i * kWidth + v * kStep)));
        hn::StoreU(state, d, to + i * kWidth + v * kStep);
        output[v] = hn::MulAdd(query, state, output[v]);
        recalled[v] = hn::MulAdd(next, state, recalled[v]);
      });
    }
    each([&](int64_t v) HWY_ATTR {
      hn::StoreU(hn::Mul(output[v], hn::Set(d, token.query_factor)), d, token.out + column + v * kStep);
    });
  }
}

void run_head(const RecurrentDeltaRule& rule, const SequenceState& sequence, int64_t head,
              const Matrix& out) {
  const int64_t key_dim = rule.heads.key_dim, value_dim = rule.heads.value_dim, size = key_dim * value_dim;
  thread_local Scratch discarded;
  float* to = sequence.after == nullptr ? discarded.floats(size) : sequence.after + head * size;
  if (sequence.before == nullptr) std::fill_n(to, size, 0.0F);
  const float* from = sequence.before == nullptr ? to : sequence.before + head * size;
  std::array<Token, kBlockTokens> block;
  for (int64_t begin = sequence.begin; begin < sequence.end; begin += kBlockTokens, from = to) {
    const std::span<Token> tokens = std::span(block).first(std::min(kBlockTokens, sequence.end - begin));
    for (int64_t t = 0; t < std::ssize(tokens); ++t) tokens[t] = read_token(rule, head, begin + t, out);
    int64_t column = 0;
    for (; column + kStripVectors * kLanes <= value_dim; column += kStripVectors * kLanes) {
      run_strip<kStripVectors>(Wide(), tokens, key_dim, column, from, to);
    }
    for (; column < value_dim; ++column) run_strip<1>(Single(), tokens, key_dim, column, from, to);
  }
}

void recurrent_delta_rule(const RecurrentDeltaRule& rule, const Matrix& out) {
  const int64_t heads = rule.heads.value_heads;
  parallel_for(std::ssize(rule.sequences) * heads,
               [&](int64_t task) { run_head(rule, rule.sequences[task / heads], task % heads, out); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(recurrent_delta_rule);

void recurrent_delta_rule(const RecurrentDeltaRule& rule, const Matrix& out) {
  HWY_DYNAMIC_DISPATCH(recurrent_delta_rule)(rule, out);
}

}  // namespace shoal::kernels
#endif
