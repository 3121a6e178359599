#include "shoal/backend/kernels/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "shoal/backend/kernels/common/prefixes.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/span_softmax-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

using layout::Range;

// As in FlashAttention, only one block of scores exists at a time. Forward takes a softmax over each span of
// keys and merges them, as generation does. Backward recomputes the scores, in larger blocks.
constexpr int64_t kQueryBlock = 96;
constexpr int64_t kKeyBlock = 512;

// Up to kQueryBlock consecutive queries of one head in one sequence. Queries and keys are named by their
// positions, which count any prefix.
struct QueryBlock {
  const Attention& attention;
  int64_t head;
  Range prefix;            // Its rows in the batch.
  int64_t sequence_begin;  // The row of the first token after the prefix.
  Range positions;
  const RandomKey* noise;  // Null without dropout.

  int64_t token_at(int64_t position) const {
    return position < prefix.size() ? prefix.begin + position : sequence_begin + position - prefix.size();
  }

  // This head's columns of a matrix that has columns for each query head. The positions must lie either all
  // within the prefix or all after it.
  Matrix of_head(const Matrix& all, Range rows) const {
    const int64_t width = all.columns / (attention.queries.columns / attention.head_dim);
    return all.block(token_at(rows.begin), head * width, rows.size(), width);
  }

  Matrix own(const Matrix& all) const { return of_head(all, positions); }

  // The same for the columns of the keys or values that serve this head.
  Matrix of_kv_head(const Matrix& all, Range rows) const {
    const int64_t width = all.columns / (attention.keys.columns / attention.head_dim);
    return all.block(token_at(rows.begin),
                     head / (attention.queries.columns / attention.keys.columns) * width, rows.size(), width);
  }

  // The same for any positions. Those on both sides of the prefix's end are copied, so that one product sums
  // over them in the order that it would without sharing. The copy is valid until this thread's next call.
  Matrix joined(const Matrix& all, Range rows) const {
    if (rows.end <= prefix.size() || rows.begin >= prefix.size()) return of_kv_head(all, rows);
    thread_local Scratch scratch;
    const Matrix before = of_kv_head(all, {rows.begin, prefix.size()});
    const Matrix after = of_kv_head(all, {prefix.size(), rows.end});
    const Matrix copy{
        {scratch.floats(rows.size() * before.columns), all.values.dtype}, rows.size(), before.columns};
    for (int64_t row = 0; row < copy.rows; ++row) {
      convert(row < before.rows ? before.at(row) : after.at(row - before.rows), copy.at(row), copy.columns);
    }
    return copy;
  }

  int64_t first_key(int64_t row) const {
    return std::max<int64_t>(0, positions.begin + row - attention.window + 1);
  }

  // The keys that a query sees among `keys`, counted from the first of those. It is empty if there are none.
  Range seen(int64_t row, Range keys) const {
    return {std::clamp(first_key(row), keys.begin, keys.end) - keys.begin,
            std::clamp(positions.begin + row + 1, keys.begin, keys.end) - keys.begin};
  }

  Product product(bool accumulate, float scale = 1) const {
    return {.accumulate = accumulate, .scale = scale, .in_bf16 = attention.in_bf16, .pairs = attention.pairs};
  }

  void score(Range keys, const Matrix& scores) const {
    gemm(own(attention.queries), joined(attention.keys, keys).transposed(), scores,
         product(false, attention.scale));
  }

  // Caps and biases one query's scores for the keys from `first` on.
  void adjust(float* scores, int64_t first, int64_t count, float* cap_derivatives = nullptr) const {
    if (attention.softcap > 0) soft_cap(scores, count, attention.softcap, cap_derivatives);
    if (attention.key_bias.rows == 0) return;
    const float* biases = row_of(attention.key_bias, head) + first;
    for (int64_t key = 0; key < count; ++key) scores[key] += biases[key];
  }

  // Writes dropout's factor for each of one query's weights, which is 0 or 1 / (1 - probability).
  void draw_dropout(int64_t row, Range keys, float* factors) const {
    const RandomKey key = noise->with(positions.begin + row).skip(keys.begin);
    const double probability = attention.dropout;
    const auto kept = static_cast<float>(1 / (1 - probability));
    for (int64_t i = 0; i < keys.size(); ++i) factors[i] = key.uniform(i) < probability ? 0 : kept;
  }
};

// Writes each query's attention over the span of keys that starts at `origin`, not yet divided by its sum.
void attend_span(const QueryBlock& block, int64_t origin, const Matrix& output, SoftmaxSum* sums) {
  thread_local Scratch scratch;
  const Range span{origin, origin + kSpanKeys};
  const Range keys = span.overlap({block.first_key(0), block.positions.end});
  // The extra cache line keeps the rows from competing for a few sets of the cache.
  const Matrix of_span = scratch.matrix(output.rows, kSpanKeys + 16);
  const Matrix weights = of_span.block(0, keys.begin - origin, output.rows, keys.size());
  std::array<float, kSpanKeys> factors{};
  block.score(keys, weights);
  for (int64_t row = 0; row < output.rows; ++row) {
    float* scores = row_of(of_span, row);
    const Range seen = block.seen(row, span);
    block.adjust(scores + seen.begin, origin + seen.begin, seen.size());
    sums[row] = span_softmax(scores, seen, {keys.begin - origin, keys.end - origin});
    if (block.noise == nullptr) continue;
    block.draw_dropout(row, keys, factors.data());
    multiply_by(factors.data(), row_of(weights, row), keys.size());
  }
  gemm(weights, block.joined(block.attention.values, keys), output, block.product(false));
}

void forward_block(const QueryBlock& block, const Matrix& out, float* logsumexp) {
  thread_local Scratch total_scratch, next_scratch;
  const Matrix own_out = block.own(out);
  const int64_t rows = own_out.rows, width = own_out.columns;
  const Matrix total = total_scratch.matrix(rows, width), next = next_scratch.matrix(rows, width);
  std::array<SoftmaxSum, kQueryBlock> sums{}, next_sums{};
  int64_t origin = block.first_key(0) / kSpanKeys * kSpanKeys;
  attend_span(block, origin, total, sums.data());
  for (origin += kSpanKeys; origin < block.positions.end; origin += kSpanKeys) {
    attend_span(block, origin, next, next_sums.data());
    for (int64_t row = 0; row < rows; ++row) {
      sums[row] = merge_spans(sums[row], row_of(total, row), next_sums[row], row_of(next, row), width);
    }
  }
  const float* sink = block.attention.sinks == nullptr ? nullptr : block.attention.sinks + block.head;
  logsumexp += block.head * out.rows + block.token_at(block.positions.begin);
  for (int64_t row = 0; row < rows; ++row) {
    normalize_output(sums[row], sink, row_of(total, row), own_out.at(row), width);
    const float of_keys = sums[row].max + std::log(sums[row].sum);
    logsumexp[row] = sink == nullptr
                         ? of_keys
                         : std::max(of_keys, *sink) + std::log1p(std::exp(-std::abs(of_keys - *sink)));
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
  const int64_t rows = block.positions.size();
  const Matrix out_gradient = block.own(gradients.out);
  const Matrix query_gradient = query_scratch.matrix(rows, attention.head_dim);
  std::array<float, kKeyBlock> factors{};
  std::array<float, kKeyBlock> cap_derivatives{};
  const bool capped = attention.softcap > 0;
  const int64_t first_row = block.head * out.rows + block.token_at(block.positions.begin);
  logsumexp += first_row;

  const Matrix own_out = block.own(out);
  std::array<float, kQueryBlock> means{};
  for (int64_t row = 0; row < rows; ++row) {
    means[row] = dot(out_gradient.at(row), own_out.at(row), own_out.columns);
    if (attention.sinks == nullptr) continue;
    gradients.sinks[first_row + row] = -std::exp(attention.sinks[block.head] - logsumexp[row]) * means[row];
  }

  const int64_t first_key = block.first_key(0);
  for (Range keys{first_key, first_key}; keys.end < block.positions.end;) {
    // A block of keys stops at the prefix's end, so that its gradients are consecutive rows.
    const int64_t limit = keys.end < block.prefix.size() ? block.prefix.size() : block.positions.end;
    keys = {keys.end, std::min(limit, keys.end + kKeyBlock)};
    const Matrix weights = weight_scratch.matrix(rows, keys.size());
    block.score(keys, weights);
    const Matrix score_gradient = score_scratch.matrix(rows, keys.size());
    gemm(out_gradient, block.of_kv_head(attention.values, keys).transposed(), score_gradient,
         block.product(false));
    for (int64_t row = 0; row < rows; ++row) {
      const Range seen = block.seen(row, keys);
      zero_unseen(row_of(weights, row), seen, {0, keys.size()});
      float* scores = row_of(weights, row) + seen.begin;
      block.adjust(scores, keys.begin + seen.begin, seen.size(), cap_derivatives.data());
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
         block.product(keys.begin > first_key, attention.scale));
  }
  for (int64_t row = 0; row < rows; ++row) {
    convert(query_gradient.at(row), block.own(gradients.queries).at(row), attention.head_dim);
  }
}

// The blocks of one head, for a sequence and those that continue it, are consecutive. The first of them is
// the only one at position 0.
std::vector<QueryBlock> query_blocks(const Attention& attention) {
  std::vector<QueryBlock> blocks;
  const std::span<const int64_t> offsets = attention.offsets, prefixes = attention.prefixes;
  const int64_t heads = attention.queries.columns / attention.head_dim;
  for (size_t first = 0, end = 1; end < offsets.size(); first = end++) {
    while (end < prefixes.size() && prefixes[end] != kNoPrefix) ++end;
    for (int64_t head = 0; head < heads; ++head) {
      for (size_t sequence = first; sequence < end; ++sequence) {
        const Range prefix = prefix_of(offsets, prefixes, sequence);
        const int64_t length = prefix.size() + offsets[sequence + 1] - offsets[sequence];
        const RandomKey* noise = attention.dropout > 0 ? &attention.noise[sequence * heads + head] : nullptr;
        for (int64_t at = prefix.size(); at < length; at += kQueryBlock) {
          blocks.push_back(
              {attention, head, prefix, offsets[sequence], {at, std::min(length, at + kQueryBlock)}, noise});
        }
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
  // Blocks that see the same keys add to the same gradients, so one task takes them all, in order.
  const std::vector<QueryBlock> blocks = query_blocks(attention);
  std::vector<size_t> starts;
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (blocks[index].positions.begin == 0) starts.push_back(index);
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
