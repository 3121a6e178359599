// As in Flash-Decoding, the keys are split into spans. A work-group handles one span for the query heads that
// share a KV head, so a single long sequence fills the device and the cache is read once. A second kernel
// merges the spans in order. They start at fixed positions, so a query's result does not depend on the batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/backend/kernels/gpu/head_dims.h"
#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"
#include "shoal/core/error.h"

namespace shoal::kernels::gpu {

inline constexpr int kBlockTokens = layout::kBlockTokens;
inline constexpr int kSpanKeys = 256;
inline constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// The limit on scratch memory. A batch that needs more is processed in several rounds.
inline constexpr int64_t kMaxPartialFloats = int64_t{16} << 20;

struct StoreInCache {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t i) const {
    const int64_t token = i / keys.columns, column = i % keys.columns;
    const int64_t head = column / cache.head_dim, dimension = column % cache.head_dim;
    const int position = places.positions[token];
    const int64_t block = places.tables[places.table_starts[token] + position / kBlockTokens];
    const int slot = position % kBlockTokens;
    const float key = floats(keys.at(token))[column], value = floats(values.at(token))[column];
    store<Group>(key, cache.keys(block, head) + (dimension * kBlockTokens + slot));
    store<Group>(value, cache.values(block, head) + (slot * cache.head_dim + dimension));
  }

  Matrix keys, values;
  KvLayer cache;
  TokenPlaces places;
};

// The positions that one token sees.
struct SeenKeys {
  SHOAL_DEVICE SeenKeys(const CachedAttention& attention, int64_t token)
      : end(attention.places.positions[token] + 1),
        begin(end > attention.window ? end - attention.window : 0) {}

  SHOAL_DEVICE int first_span() const { return begin / kSpanKeys; }
  SHOAL_DEVICE int spans() const { return (end - 1) / kSpanKeys - first_span() + 1; }

  int end, begin;
};

// For each token, head and visible span, attention that has not yet been divided by the softmax's sum.
struct Partials {
  // An entry is the weighted sum of values, then the maximum score, then the sum of weights e^(score - max).
  SHOAL_HOST_DEVICE int64_t stride() const { return head_dim + 2; }

  SHOAL_DEVICE float* of(int64_t token, int64_t head, int64_t span) const {
    return memory + ((token * heads + head) * spans + span) * stride();
  }
  SHOAL_DEVICE float& max(float* partial) const { return partial[head_dim]; }
  SHOAL_DEVICE float& sum(float* partial) const { return partial[head_dim + 1]; }

  float* memory;
  int64_t heads, spans, head_dim;
};

// One work-group's task. Keys are numbered from the start of the span.
struct Span {
  SHOAL_DEVICE int first_block() const { return begin / kBlockTokens; }
  SHOAL_DEVICE int end_block() const { return (end + kBlockTokens - 1) / kBlockTokens; }

  int64_t token;
  int index;   // The span's index among those that the token sees.
  int origin;  // Its first position.
  int kv_head, first_head, heads;
  int begin, end;         // The keys that the token sees.
  const int32_t* blocks;  // The span's block table. Only blocks with a visible key may be read.
};

// Attends to one span for up to kHeads query heads. Both products work alike: a work-item owns two adjacent
// columns of a matrix in the cache (two keys, then two dimensions of the values) and sums down them for every
// head.
template <DType kDType, int kHeads>
struct AttendSpan {
  static constexpr int kItems = kSpanKeys / 2;
  static constexpr int kDepth = kBlockTokens;  // The number of rows that a work-item loads at once.
  // The largest head that local memory has room for.
  static constexpr int kWidest = 4 * kMaxHeadDim / kHeads;
  static_assert(kWidest >= kSpanKeys);

  using Pair = StoredPacket<kDType, 2>;
  using Sums = Packet<float, 2>[kHeads];
  template <int kSteps>
  using HeadRows = Packet<float, kDepth>[kHeads][kSteps];

  struct Local {
    // First the zero-padded queries, later each split's weighted sum of values.
    HeadRows<kWidest / kDepth> vectors;
    HeadRows<kSpanKeys / kDepth> weights;  // First the scores, later the softmax's weights.
  };

  template <int kSteps>
  SHOAL_DEVICE static float& at(HeadRows<kSteps>& rows, int head, unsigned i) {
    return rows[head][i / kDepth][i % kDepth];
  }

  SHOAL_HOST_DEVICE int queries_per_kv() const { return partials.heads / attention.cache.num_kv_heads; }
  SHOAL_HOST_DEVICE int tiles() const { return (queries_per_kv() + kHeads - 1) / kHeads; }
  SHOAL_DEVICE int head_dim() const { return partials.head_dim; }

  int64_t groups() const {
    return attention.queries.rows * partials.spans * attention.cache.num_kv_heads * tiles();
  }

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& local) const {
    const Span span = span_of(group.index);
    if (span.end <= 0) return;
    read_queries(group, span, local);
    group.barrier();
    score(group, span, local);
    group.barrier();
    softmax(group, span, local);
    group.barrier();
    sum_values(group, span, local);
    group.barrier();
    write_outputs(group, span, local);
  }

  SHOAL_DEVICE Span span_of(int64_t group) const {
    const int per_span = attention.cache.num_kv_heads * tiles();
    const int kv_head = static_cast<int>(group % per_span) / tiles();
    const int skipped = static_cast<int>(group % per_span) % tiles() * kHeads;
    const int index = group / per_span % partials.spans;
    const int64_t token = group / per_span / partials.spans;
    const SeenKeys seen(attention, token);
    const int origin = (seen.first_span() + index) * kSpanKeys;
    return {.token = token,
            .index = index,
            .origin = origin,
            .kv_head = kv_head,
            .first_head = kv_head * queries_per_kv() + skipped,
            .heads = std::min(queries_per_kv() - skipped, int{kHeads}),
            .begin = std::max(seen.begin - origin, 0),
            .end = std::min(seen.end - origin, int{kSpanKeys}),
            .blocks = attention.places.tables + attention.places.table_starts[token] + origin / kBlockTokens};
  }

  template <typename Group>
  SHOAL_DEVICE void read_queries(const Group& group, const Span& span, Local& local) const {
    const float* queries = floats(attention.queries.at(span.token)) + span.first_head * head_dim();
    for (int i = group.item; i < round_up(head_dim(), kDepth); i += group.items) {
      SHOAL_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        at(local.vectors, head, i) = head < span.heads && i < head_dim() ? queries[head * head_dim() + i] : 0;
      }
    }
  }

  // Adds kDepth rows of a pair of columns, times each head's factors. Rows outside [begin, end) may hold
  // garbage, so they are not read.
  template <typename Group, int kSteps>
  SHOAL_DEVICE static void add_rows(const Pair* column, int stride, int begin, int end,
                                    const HeadRows<kSteps>& factors, int step, Sums& sums) {
    Pair stored[kDepth];
    SHOAL_UNROLL
    for (int row = 0; row < kDepth; ++row) {
      stored[row] = row >= begin && row < end ? column[row * stride] : Pair{};
    }
    Packet<float, 2> pairs[kDepth];
    SHOAL_UNROLL
    for (int row = 0; row < kDepth; ++row) pairs[row] = widen<Group, kDType, 2>(stored[row]);
    SHOAL_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      SHOAL_UNROLL
      for (int row = 0; row < kDepth; ++row) {
        sums[head][0] = Group::multiply_add(pairs[row][0], factors[head][step][row], sums[head][0]);
        sums[head][1] = Group::multiply_add(pairs[row][1], factors[head][step][row], sums[head][1]);
      }
    }
  }

  // Computes the scores of whole cache blocks. Masked keys get kNoScore, whatever their slots hold.
  template <typename Group>
  SHOAL_DEVICE void score(const Group& group, const Span& span, Local& local) const {
    constexpr int kStride = kBlockTokens / 2;
    for (int key = span.first_block() * kBlockTokens + 2 * group.item; key < span.end_block() * kBlockTokens;
         key += 2 * group.items) {
      const Array keys = attention.cache.keys(span.blocks[key / kBlockTokens], span.kv_head);
      const Pair* column = static_cast<const Pair*>(keys.data) + key % kBlockTokens / 2;
      Sums sums = {};
      for (int step = 0; step * kDepth < head_dim(); ++step, column += kDepth * kStride) {
        add_rows<Group>(column, kStride, 0, head_dim() - step * kDepth, local.vectors, step, sums);
      }
      SHOAL_UNROLL
      for (int i = 0; i < 2 * kHeads; ++i) {
        const bool seen = key + i % 2 >= span.begin && key + i % 2 < span.end;
        at(local.weights, i / 2, key + i % 2) = seen ? sums[i / 2][i % 2] * attention.scale : kNoScore;
      }
    }
  }

  // Turns the scores into unnormalized weights, with one subgroup for each head.
  template <typename Group>
  SHOAL_DEVICE void softmax(const Group& group, const Span& span, Local& local) const {
    const int first = span.first_block() * kBlockTokens + group.lane, end = span.end_block() * kBlockTokens;
    for (int head = group.subgroup; head < span.heads; head += group.subgroups) {
      float max = kNoScore, sum = 0;
      for (int key = first; key < end; key += group.lanes) {
        float& score = at(local.weights, head, key);
        if (attention.softcap > 0 && key >= span.begin && key < span.end) {
          score = attention.softcap * std::tanh(score / attention.softcap);
        }
        if (attention.key_bias.rows > 0 && key < span.end) {
          score += floats(attention.key_bias.at(span.first_head + head))[span.origin + key];
        }
        max = std::fmax(max, score);
      }
      max = group.subgroup_max(max);
      for (int key = first; key < end; key += group.lanes) {
        float& weight = at(local.weights, head, key);
        weight = std::exp(weight - max);
        sum += weight;
      }
      sum = group.subgroup_sum(sum);
      if (group.lane != 0) continue;
      float* partial = partials.of(span.token, span.first_head + head, span.index);
      partials.max(partial) = max;
      partials.sum(partial) = sum;
    }
  }

  // A small head needs only some of the work-items, so they are split into sets that take the blocks in turn.
  SHOAL_DEVICE int splits(const Span& span) const {
    return std::min(std::max(kSpanKeys / head_dim(), 1), span.end_block() - span.first_block());
  }

  template <typename Group>
  SHOAL_DEVICE void sum_values(const Group& group, const Span& span, Local& local) const {
    const int pairs = head_dim() / 2, split_count = splits(span);
    for (int item = group.item; item < split_count * pairs; item += group.items) {
      Sums sums = {};
      for (int block = span.first_block() + item / pairs; block < span.end_block(); block += split_count) {
        const Array values = attention.cache.values(span.blocks[block], span.kv_head);
        add_rows<Group>(static_cast<const Pair*>(values.data) + item % pairs, pairs,
                        span.begin - block * kBlockTokens, span.end - block * kBlockTokens, local.weights,
                        block, sums);
      }
      SHOAL_UNROLL
      for (int i = 0; i < 2 * kHeads; ++i) at(local.vectors, i / 2, 2 * item + i % 2) = sums[i / 2][i % 2];
    }
  }

  template <typename Group>
  SHOAL_DEVICE void write_outputs(const Group& group, const Span& span, Local& local) const {
    const int split_count = splits(span);
    for (int i = group.item; i < span.heads * head_dim(); i += group.items) {
      const int head = i / head_dim(), dimension = i % head_dim();
      float sum = 0;
      for (int split = 0; split < split_count; ++split) {
        sum += at(local.vectors, head, split * head_dim() + dimension);
      }
      partials.of(span.token, span.first_head + head, span.index)[dimension] = sum;
    }
  }

  CachedAttention attention;
  Partials partials;
};

struct MergeSpans {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t i) const {
    const int64_t token = i / out.columns, column = i % out.columns;
    const int64_t dimension = column % partials.head_dim;
    const int spans = SeenKeys(attention, token).spans();
    float* const first = partials.of(token, column / partials.head_dim, 0);
    float max = kNoScore, sum = 0, output = 0;
    for (int span = 0; span < spans; ++span) {
      max = std::fmax(max, partials.max(first + span * partials.stride()));
    }
    for (int span = 0; span < spans; ++span) {
      float* partial = first + span * partials.stride();
      const float rescale = std::exp(partials.max(partial) - max);
      sum = Group::multiply_add(partials.sum(partial), rescale, sum);
      output = Group::multiply_add(partial[dimension], rescale, output);
    }
    if (attention.sinks != nullptr) sum += std::exp(attention.sinks[column / partials.head_dim] - max);
    floats(out.at(token))[column] = output / sum;
  }

  CachedAttention attention;
  Partials partials;
  Matrix out;
};

// Four heads cost no more than one, since the kernel is memory-bound.
template <DType kDType, typename Launcher>
void attend_spans(const Queue<Launcher>& queue, const CachedAttention& attention, const Partials& partials) {
  const auto run = [&](const auto& kernel) { queue.run_groups(kernel.groups(), kernel); };
  if (partials.heads <= 4 * attention.cache.num_kv_heads ||
      partials.head_dim > AttendSpan<kDType, 8>::kWidest) {
    return run(AttendSpan<kDType, 4>{attention, partials});
  }
  run(AttendSpan<kDType, 8>{attention, partials});
}

inline CachedAttention some_tokens(CachedAttention attention, int64_t first, int64_t count) {
  attention.queries = attention.queries.block(first, 0, count, attention.queries.columns);
  attention.places.positions += first;
  attention.places.table_starts += first;
  return attention;
}

template <typename Launcher>
void attend_cached(const Queue<Launcher>& queue, const CachedAttention& attention, const Matrix& out) {
  if (out.rows == 0 || out.columns == 0) return;
  const int64_t head_dim = attention.cache.head_dim;
  ensure(takes_head_dim(head_dim), "the attention kernel cannot take a head size of ", head_dim);
  ensure(attention.cache.latent_dim == 0, "the attention kernel cannot take a cache of latents");
  const int64_t window = std::min(attention.window, attention.longest);
  const int64_t spans = std::min(ceil_div(attention.longest, kSpanKeys), ceil_div(window - 1, kSpanKeys) + 1);
  Partials partials{nullptr, out.columns / head_dim, spans, head_dim};
  const int64_t per_token = partials.heads * spans * partials.stride();
  const int64_t round_tokens = std::clamp<int64_t>(kMaxPartialFloats / per_token, 1, out.rows);
  const Scratch memory = queue.scratch(round_tokens * per_token);
  partials.memory = memory.get();
  const DType dtype = attention.cache.first_block.dtype;
  for (int64_t first = 0; first < out.rows; first += round_tokens) {
    const int64_t tokens = std::min(round_tokens, out.rows - first);
    const CachedAttention some = some_tokens(attention, first, tokens);
    if (dtype == DType::Fp32) attend_spans<DType::Fp32>(queue, some, partials);
    if (dtype == DType::Fp16) attend_spans<DType::Fp16>(queue, some, partials);
    if (dtype == DType::Bf16) attend_spans<DType::Bf16>(queue, some, partials);
    queue.run_each(tokens * out.columns,
                   MergeSpans{some, partials, out.block(first, 0, tokens, out.columns)});
  }
}

}  // namespace shoal::kernels::gpu
