#include "shoal/backend/kernels/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// As in FlashAttention, only one block of scores exists at a time. Forward keeps an online softmax, and
// backward recomputes the scores.
constexpr int64_t kQueryBlock = 96;
constexpr int64_t kKeyBlock = 512;

struct Span {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Up to kQueryBlock consecutive queries of one head in one sequence.
struct QueryBlock {
  const Attention& attention;
  int64_t head;
  int64_t sequence_begin;
  Span tokens;
  const RandomKey* noise;  // Null without dropout.

  // This head's columns of a matrix that has columns for each query head.
  Matrix of_head(const Matrix& all, Span rows) const {
    const int64_t width = all.columns / (attention.queries.columns / attention.head_dim);
    return all.block(rows.begin, head * width, rows.size(), width);
  }

  Matrix own(const Matrix& all) const { return of_head(all, tokens); }

  // The columns of the keys or values that serve this head.
  Matrix of_kv_head(const Matrix& all, Span rows) const {
    const int64_t width = all.columns / (attention.keys.columns / attention.head_dim);
    return all.block(rows.begin, head / (attention.queries.columns / attention.keys.columns) * width,
                     rows.size(), width);
  }

  int64_t first_key(int64_t token) const { return std::max(sequence_begin, token - attention.window + 1); }

  Span keys_from(int64_t first) const { return {first, std::min(tokens.end, first + kKeyBlock)}; }

  Product product(bool accumulate, float scale = 1) const {
    return {.accumulate = accumulate, .scale = scale, .pairs = attention.pairs};
  }

  Matrix scores(Span keys, Scratch& scratch) const {
    const Matrix result = scratch.matrix(tokens.size(), keys.size());
    gemm(own(attention.queries), of_kv_head(attention.keys, keys).transposed(), result,
         product(false, attention.scale));
    return result;
  }

  // Zeroes the masked entries in one query's row, and returns the range of those that it can see.
  Span mask(int64_t row, Span keys, float* entries) const {
    const int64_t token = tokens.begin + row;
    const int64_t begin = std::clamp(first_key(token), keys.begin, keys.end) - keys.begin;
    const int64_t end = std::clamp(token + 1, keys.begin, keys.end) - keys.begin;
    std::fill(entries, entries + begin, 0.0F);
    std::fill(entries + end, entries + keys.size(), 0.0F);
    return {begin, end};
  }

  // Writes dropout's factor for each of one query's weights, which is 0 or 1 / (1 - probability).
  void draw_dropout(int64_t row, Span keys, float* factors) const {
    const RandomKey key = noise->with(tokens.begin + row - sequence_begin).skip(keys.begin - sequence_begin);
    const double probability = attention.dropout;
    const auto kept = static_cast<float>(1 / (1 - probability));
    for (int64_t i = 0; i < keys.size(); ++i) factors[i] = key.uniform(i) < probability ? 0 : kept;
  }
};

void forward_block(const QueryBlock& block, const Matrix& out, float* logsumexp) {
  thread_local Scratch score_scratch, output_scratch;
  const int64_t rows = block.tokens.size();
  const Matrix own_out = block.own(out);
  const Matrix output = output_scratch.matrix(rows, own_out.columns);
  std::fill_n(row_of(output, 0), rows * output.columns, 0.0F);
  std::array<float, kQueryBlock> sums{};
  std::array<float, kQueryBlock> maxima{};
  std::array<float, kKeyBlock> factors{};
  // A sink is a key that comes before all others and whose value is zero.
  const float* sinks = block.attention.sinks;
  maxima.fill(sinks == nullptr ? std::numeric_limits<float>::lowest() : sinks[block.head]);
  sums.fill(sinks == nullptr ? 0 : 1);

  for (int64_t first = block.first_key(block.tokens.begin); first < block.tokens.end; first += kKeyBlock) {
    const Span keys = block.keys_from(first);
    const Matrix weights = block.scores(keys, score_scratch);
    for (int64_t row = 0; row < rows; ++row) {
      const Span seen = block.mask(row, keys, row_of(weights, row));
      float* scores = row_of(weights, row) + seen.begin;
      if (block.attention.softcap > 0) soft_cap(scores, seen.size(), block.attention.softcap);
      const float max = std::max(maxima[row], max_of(scores, seen.size()));
      if (sums[row] != 0 && max != maxima[row]) {
        const float rescale = std::exp(maxima[row] - max);
        sums[row] *= rescale;
        scale_into(output.at(row), rescale, output.at(row), output.columns);
      }
      maxima[row] = max;
      sums[row] += exponentiate(scores, seen.size(), max);
      if (block.noise == nullptr) continue;
      block.draw_dropout(row, keys, factors.data());
      multiply_by(factors.data(), row_of(weights, row), keys.size());
    }
    gemm(weights, block.of_kv_head(block.attention.values, keys), output, block.product(true));
  }
  for (int64_t row = 0; row < rows; ++row) {
    scale_into(output.at(row), 1 / sums[row], own_out.at(row), output.columns);
    logsumexp[block.head * out.rows + block.tokens.begin + row] = maxima[row] + std::log(sums[row]);
  }
}

// Turns the gradients of a softmax's outputs into those of its scores. `mean` is the sum of output x
// gradient.
void softmax_backward(const float* weights, float mean, float* gradients, int64_t count) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    const auto centred = hn::Sub(hn::LoadU(d, gradients + i), hn::Set(d, mean));
    hn::StoreU(hn::Mul(hn::LoadU(d, weights + i), centred), d, gradients + i);
  });
}

void backward_block(const QueryBlock& block, const Matrix& out, const float* logsumexp,
                    const AttentionGradients& gradients) {
  thread_local Scratch weight_scratch, score_scratch, query_scratch;
  const Attention& attention = block.attention;
  const int64_t rows = block.tokens.size();
  const Matrix out_gradient = block.own(gradients.out);
  const Matrix query_gradient = query_scratch.matrix(rows, attention.head_dim);
  std::array<float, kKeyBlock> factors{};
  std::array<float, kKeyBlock> cap_derivatives{};
  const bool capped = attention.softcap > 0;
  const int64_t first_row = block.head * out.rows + block.tokens.begin;
  logsumexp += first_row;

  const Matrix own_out = block.own(out);
  std::array<float, kQueryBlock> means{};
  for (int64_t row = 0; row < rows; ++row) {
    means[row] = dot(out_gradient.at(row), own_out.at(row), own_out.columns);
    if (attention.sinks == nullptr) continue;
    gradients.sinks[first_row + row] = -std::exp(attention.sinks[block.head] - logsumexp[row]) * means[row];
  }

  const int64_t first_key = block.first_key(block.tokens.begin);
  for (int64_t first = first_key; first < block.tokens.end; first += kKeyBlock) {
    const Span keys = block.keys_from(first);
    const Matrix weights = block.scores(keys, weight_scratch);
    const Matrix score_gradient = score_scratch.matrix(rows, keys.size());
    gemm(out_gradient, block.of_kv_head(attention.values, keys).transposed(), score_gradient,
         block.product(false));
    for (int64_t row = 0; row < rows; ++row) {
      const Span seen = block.mask(row, keys, row_of(weights, row));
      float* scores = row_of(weights, row) + seen.begin;
      if (capped) soft_cap(scores, seen.size(), attention.softcap, cap_derivatives.data());
      exponentiate(scores, seen.size(), logsumexp[row]);
      if (block.noise != nullptr) {
        block.draw_dropout(row, keys, factors.data());
        multiply_by(factors.data(), row_of(score_gradient, row), keys.size());
      }
      softmax_backward(row_of(weights, row), means[row], row_of(score_gradient, row), keys.size());
      if (capped) multiply_by(cap_derivatives.data(), row_of(score_gradient, row) + seen.begin, seen.size());
      if (block.noise != nullptr) multiply_by(factors.data(), row_of(weights, row), keys.size());
    }
    gemm(weights.transposed(), out_gradient, block.of_head(gradients.values, keys), block.product(true));
    gemm(score_gradient.transposed(), block.own(attention.queries), block.of_head(gradients.keys, keys),
         block.product(true, attention.scale));
    gemm(score_gradient, block.of_kv_head(attention.keys, keys), query_gradient,
         block.product(first > first_key, attention.scale));
  }
  for (int64_t row = 0; row < rows; ++row) {
    convert(query_gradient.at(row), block.own(gradients.queries).at(row), attention.head_dim);
  }
}

// The blocks are ordered by sequence, then by head, then by position.
std::vector<QueryBlock> query_blocks(const Attention& attention) {
  std::vector<QueryBlock> blocks;
  const int64_t heads = attention.queries.columns / attention.head_dim;
  for (size_t sequence = 0; sequence + 1 < attention.offsets.size(); ++sequence) {
    const Span tokens{attention.offsets[sequence], attention.offsets[sequence + 1]};
    for (int64_t head = 0; head < heads; ++head) {
      const RandomKey* noise = attention.dropout > 0 ? &attention.noise[sequence * heads + head] : nullptr;
      for (int64_t begin = tokens.begin; begin < tokens.end; begin += kQueryBlock) {
        blocks.push_back(
            {attention, head, tokens.begin, {begin, std::min(tokens.end, begin + kQueryBlock)}, noise});
      }
    }
  }
  return blocks;
}

void attend(const Attention& attention, const Matrix& out, float* logsumexp) {
  const std::vector<QueryBlock> blocks = query_blocks(attention);
  parallel_for(std::ssize(blocks), [&](int64_t index) { forward_block(blocks[index], out, logsumexp); });
}

void attend_backward(const Attention& attention, const Matrix& out, const float* logsumexp,
                     const AttentionGradients& gradients) {
  // The blocks of one head and sequence add to the same key gradients, so one task takes them all, in order.
  const std::vector<QueryBlock> blocks = query_blocks(attention);
  std::vector<size_t> starts;
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (blocks[index].tokens.begin == blocks[index].sequence_begin) starts.push_back(index);
  }
  starts.push_back(blocks.size());
  parallel_for(std::ssize(starts) - 1, [&](int64_t task) {
    for (size_t index = starts[task]; index < starts[task + 1]; ++index) {
      backward_block(blocks[index], out, logsumexp, gradients);
    }
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(attend);
HWY_EXPORT(attend_backward);

void attend(const Attention& attention, const Matrix& out, float* logsumexp) {
  HWY_DYNAMIC_DISPATCH(attend)(attention, out, logsumexp);
}

void attend_backward(const Attention& attention, const Matrix& out, const float* logsumexp,
                     const AttentionGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(attend_backward)(attention, out, logsumexp, gradients);
}

}  // namespace shoal::kernels
#endif
