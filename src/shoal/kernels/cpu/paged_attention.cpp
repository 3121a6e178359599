// Keys are taken in spans that are fixed by position. Each span gets a softmax of its own, and the spans are
// merged in order. Keys that a query cannot see add exact zeros. So a query's result is the same whichever
// queries share its tile, and whether one thread takes all its spans or several do.
#include "shoal/kernels/cpu/paged_attention.h"

#include <algorithm>
#include <vector>

#include "shoal/base/parallel.h"
#include "shoal/kernels/cpu/scratch.h"
#include "shoal/layout/range.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/kernels/cpu/paged_attention.cpp"
#include <hwy/foreach_target.h>
#include "shoal/kernels/cpu/patch-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

using layout::kBlockTokens;
using layout::Range;

constexpr int64_t kSpanKeys = 256;
constexpr int64_t kTileRows = 24;
constexpr int64_t kVectors = 2;
constexpr int64_t kColumns = kVectors * kLanes;
static_assert(kBlockTokens % kLanes == 0 && kSpanKeys % kColumns == 0 && kSpanKeys % kBlockTokens == 0);
static_assert(kColumns * bytes_of(DType::Fp32) <= KvLayer::kSlackBytes);

// Some tokens of one chunk, under one key head. Its rows are their queries, token by token.
struct Tile {
  const PagedAttention* attention;
  const layout::PagedChunk* chunk;
  int64_t key_head;
  int64_t first_token;  // In the pass.
  Range positions;

  int64_t head_size() const { return attention->cache.head_size; }
  int64_t group() const { return attention->queries.columns / attention->keys.columns; }
  int64_t rows() const { return positions.size() * group(); }

  Range seen_from(int64_t position) const {
    return {std::max<int64_t>(0, position - attention->window + 1), position + 1};
  }
  Range keys() const { return {seen_from(positions.begin).begin, positions.end}; }
  Range spans() const { return {keys().begin / kSpanKeys, ceil_div(positions.end, kSpanKeys)}; }

  // Past the tile's last token this gives that token's block, since the table may end there.
  int64_t block_at(int64_t position) const {
    return chunk->blocks[std::min(position, positions.end - 1) / kBlockTokens];
  }
  Array keys_at(int64_t position) const {
    return attention->cache.keys(block_at(position), key_head) + position % kBlockTokens;
  }
  Array values_at(int64_t position) const {
    return attention->cache.values(block_at(position), key_head) + position % kBlockTokens * head_size();
  }

  // A row's part of a matrix shaped like the queries.
  float* own(const Matrix& all, int64_t row) const {
    return row_of(all, first_token + row / group()) + (key_head * group() + row % group()) * head_size();
  }
};

void store_tile(const Tile& tile) {
  const int64_t size = tile.head_size();
  for (int64_t i = 0; i < tile.positions.size(); ++i) {
    const float* key = row_of(tile.attention->keys, tile.first_token + i) + tile.key_head * size;
    const Array to = tile.keys_at(tile.positions.begin + i);
    for (int64_t k = 0; k < size; ++k) store(hn::Set(Single(), key[k]), Single(), to, k * kBlockTokens);
    convert(tile.attention->values.at(tile.first_token + i, tile.key_head * size),
            tile.values_at(tile.positions.begin + i), size);
  }
}

// For each row of a tile, a softmax over some keys that has yet to be divided by its sum.
class Partial {
 public:
  Partial(const Tile& tile, float* memory) : memory_(memory), stride_(stride(tile)) {}

  static int64_t floats(const Tile& tile) { return tile.rows() * stride(tile); }

  float* mix(int64_t row) const { return memory_ + row * stride_; }  // The weighted values, padded.
  float& peak(int64_t row) const { return mix(row + 1)[-2]; }        // The weights are e^(score - peak).
  float& sum(int64_t row) const { return mix(row + 1)[-1]; }

 private:
  static int64_t stride(const Tile& tile) { return round_up(tile.head_size(), kColumns) + 16; }

  float* memory_;
  int64_t stride_;
};

// The part of a span that one strip of a tile sees.
struct Span {
  const Tile& tile;
  int64_t origin;  // The span's first position.
  Range keys;
  int64_t first_row;
  float* scores;  // [the strip's rows, kSpanKeys]

  float* score(int64_t row, int64_t position) const {
    return scores + (row - first_row) * kSpanKeys + (position - origin);
  }
};

// Asks for `count` values from memory, ahead of their use.
HWY_INLINE void prefetch(Array values, int64_t count) {
  for (int64_t at = 0; at < count * bytes_of(values.dtype); at += kLineBytes) {
    __builtin_prefetch(static_cast<const std::byte*>(values.data) + at, 0, 2);
  }
}

// Scores whole vectors of keys, so those beyond the span's ends get whatever their slots hold.
template <DType kDType, int64_t kRows>
HWY_NOINLINE void score_strip(const Span& span) {
  const int64_t first_row = span.first_row;
  const Wide d;
  const Tile& tile = span.tile;
  const int64_t depth = tile.head_size();
  const Vector scale = hn::Set(d, tile.attention->scale);
  const float* queries[kRows];
  for (int64_t row = 0; row < kRows; ++row) queries[row] = tile.own(tile.attention->queries, first_row + row);
  for (int64_t key = span.keys.begin / kColumns * kColumns; key < span.keys.end; key += kColumns) {
    void* keys[kVectors];
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t position = key + v * kLanes;
      keys[v] = tile.keys_at(position).data;
      if (first_row > 0 || position % kBlockTokens != 0) continue;
      prefetch(tile.keys_at(position + 2 * kBlockTokens), depth * kBlockTokens);
      prefetch(tile.values_at(position), depth * kBlockTokens);
    }
    Patch<kRows, kVectors> patch;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      patch.add([&](int64_t row) { return queries[row][k]; },
                [&](int64_t column)
                    HWY_ATTR { return load(d, {keys[column / kLanes], kDType}, k * kBlockTokens); });
    }
    float* scores = span.score(first_row, key);
    patch.for_each([&](int64_t row, int64_t column, Vector sum)
                       HWY_ATTR { hn::Store(hn::Mul(sum, scale), d, scores + row * kSpanKeys + column); });
  }
}

// Turns one row's scores into weights, which are 0 for the keys that it cannot see.
void weigh_row(const Span& span, int64_t row, const Partial& partial) {
  const Tile& tile = span.tile;
  const Range seen = span.keys.overlap(tile.seen_from(tile.positions.begin + row / tile.group()));
  const Range padded{seen.begin / kLanes * kLanes, round_up(seen.end, kLanes)};
  const auto at = [&](int64_t position) { return span.score(row, position); };
  if (const Matrix& bias = tile.attention->key_bias; bias.rows > 0) {
    const float* biases = row_of(bias, tile.key_head * tile.group() + row % tile.group());
    for (int64_t key = seen.begin; key < seen.end; ++key) *at(key) += biases[key];
  }
  std::fill(at(padded.begin), at(seen.begin), -std::numeric_limits<float>::infinity());
  std::fill(at(seen.end), at(padded.end), -std::numeric_limits<float>::infinity());
  partial.peak(row) = max_of(at(padded.begin), padded.size());
  partial.sum(row) = exponentiate(at(padded.begin), padded.size(), partial.peak(row));
  std::fill(at(span.keys.begin), at(seen.begin), 0.0F);
  std::fill(at(seen.end), at(span.keys.end), 0.0F);
}

// Reads no value outside the span, where a slot may hold anything, except into the padding of a row.
template <DType kDType, int64_t kRows>
HWY_NOINLINE void mix_strip(const Span& span, const Partial& partial) {
  const int64_t first_row = span.first_row;
  const Wide d;
  const int64_t size = span.tile.head_size();
  for (int64_t first = 0; first < size; first += kColumns) {
    Patch<kRows, kVectors> patch;
    const float* weights = span.score(first_row, span.keys.begin);
    for (int64_t key = span.keys.begin; key < span.keys.end;) {
      Array values = Array{span.tile.values_at(key).data, kDType} + first;
      const int64_t end = std::min(span.keys.end, round_up(key + 1, kBlockTokens));
#pragma GCC unroll 2
      for (; key < end; ++key, ++weights, values = values + size) {
        patch.add([&](int64_t row) { return weights[row * kSpanKeys]; },
                  [&](int64_t column) HWY_ATTR { return load(d, values, column); });
      }
    }
    patch.for_each([&](int64_t row, int64_t column, Vector sum)
                       HWY_ATTR { hn::Store(sum, d, partial.mix(first_row + row) + first + column); });
  }
}

void attend_span(const Tile& tile, int64_t index, const Partial& partial) {
  HWY_ALIGN float scores[kStripRows * kSpanKeys];
  const int64_t origin = index * kSpanKeys;
  const Strips strips(tile.rows());
  for (int64_t strip = 0; strip < strips.count(); ++strip) {
    const int64_t first = strips.first_row(strip);
    const int64_t end = first + strips.height(strip);
    const Range seen{tile.seen_from(tile.positions.begin + first / tile.group()).begin,
                     tile.positions.begin + ceil_div(end, tile.group())};
    const Span span{tile, origin, Range{origin, origin + kSpanKeys}.overlap(seen), first, scores};
    with_dtype(tile.attention->cache.first_block.dtype, [&](auto dtype) HWY_ATTR {
      with_height(end - first, [&](auto height) HWY_ATTR {
        score_strip<decltype(dtype)::value, height()>(span);
        for (int64_t row = first; row < end; ++row) weigh_row(span, row, partial);
        mix_strip<decltype(dtype)::value, height()>(span, partial);
      });
    });
  }
}

void merge(const Tile& tile, const Partial& next, const Partial& total) {
  for (int64_t row = 0; row < tile.rows(); ++row) {
    const float peak = std::max(total.peak(row), next.peak(row));
    const float old_share = hn::GetLane(exponential(Single(), hn::Set(Single(), total.peak(row) - peak)));
    const float new_share = hn::GetLane(exponential(Single(), hn::Set(Single(), next.peak(row) - peak)));
    total.peak(row) = peak;
    total.sum(row) = total.sum(row) * old_share + next.sum(row) * new_share;
    for_each_vector(tile.head_size(), [&](auto d, int64_t i) HWY_ATTR {
      const auto faded = hn::Mul(hn::LoadU(d, total.mix(row) + i), hn::Set(d, old_share));
      hn::StoreU(hn::MulAdd(hn::LoadU(d, next.mix(row) + i), hn::Set(d, new_share), faded), d,
                 total.mix(row) + i);
    });
  }
}

void finish(const Tile& tile, const Partial& total, const Matrix& out) {
  for (int64_t row = 0; row < tile.rows(); ++row) {
    scale_into({total.mix(row)}, 1 / total.sum(row), {tile.own(out, row)}, tile.head_size());
  }
}

void attend_tile(const Tile& tile, const Matrix& out) {
  thread_local Scratch total_scratch, next_scratch;
  const Partial total(tile, total_scratch.floats(Partial::floats(tile)));
  const Partial next(tile, next_scratch.floats(Partial::floats(tile)));
  const Range spans = tile.spans();
  attend_span(tile, spans.begin, total);
  for (int64_t span = spans.begin + 1; span < spans.end; ++span) {
    attend_span(tile, span, next);
    merge(tile, next, total);
  }
  finish(tile, total, out);
}

// For tiles of one token each that are too few to keep the threads busy: every span is a task.
void attend_by_span(const std::vector<Tile>& tiles, const Matrix& out) {
  thread_local Scratch scratch;
  std::vector<std::pair<const Tile*, int64_t>> tasks;
  for (const Tile& tile : tiles) {
    for (int64_t span = tile.spans().begin; span < tile.spans().end; ++span) tasks.emplace_back(&tile, span);
  }
  const Matrix memory = scratch.matrix(std::ssize(tasks), Partial::floats(tiles[0]));
  const auto partial = [&](int64_t task) { return Partial(tiles[0], row_of(memory, task)); };
  parallel_for(std::ssize(tasks),
               [&](int64_t i) { attend_span(*tasks[i].first, tasks[i].second, partial(i)); });
  int64_t first = 0;
  for (const Tile& tile : tiles) {
    for (int64_t i = 1; i < tile.spans().size(); ++i) merge(tile, partial(first + i), partial(first));
    finish(tile, partial(first), out);
    first += tile.spans().size();
  }
}

// Cut at multiples of `tokens` positions. A head's tiles are neighbours, since they read the same keys.
std::vector<Tile> cut_tiles(const PagedAttention& attention, int64_t tokens) {
  std::vector<Tile> tiles;
  int64_t first_token = 0;
  for (const layout::PagedChunk& chunk : attention.chunks) {
    const Range all{chunk.cached, chunk.cached + chunk.count};
    for (int64_t head = 0; head < attention.cache.key_heads; ++head) {
      for (int64_t at = all.begin / tokens * tokens; at < all.end; at += tokens) {
        const Range positions = all.overlap({at, at + tokens});
        tiles.push_back({&attention, &chunk, head, first_token + positions.begin - all.begin, positions});
      }
    }
    first_token += chunk.count;
  }
  return tiles;
}

void attend_paged(const PagedAttention& attention, const Matrix& out) {
  const std::vector<Tile> blocks = cut_tiles(attention, kBlockTokens);
  parallel_blocks(std::ssize(blocks), 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) store_tile(blocks[i]);
  });
  const std::vector<Tile> tiles = cut_tiles(attention, ceil_div(kTileRows, blocks[0].group()));
  const bool decoding = attention.queries.rows == std::ssize(attention.chunks);
  if (decoding && thread_count() > 1 && std::ssize(tiles) < 4 * thread_count()) {
    return attend_by_span(tiles, out);
  }
  parallel_for(std::ssize(tiles), [&](int64_t i) { attend_tile(tiles[i], out); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(attend_paged);

void attend_paged(const PagedAttention& attention, const Matrix& out) {
  if (out.rows > 0 && out.columns > 0) HWY_DYNAMIC_DISPATCH(attend_paged)(attention, out);
}

}  // namespace shoal::kernels
#endif
