#include "shoal/backend/kernels/cpu/packed_products.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "shoal/backend/kernels/cpu/activation.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"
#include "shoal/core/read_ahead.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/packed_products.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileTokens = 96;
constexpr int64_t kTileSums = 24 << 10;     // A tile's sums must fit in the L2 cache.
constexpr int64_t kTileWeights = 1 << 20;   // Small tiles keep a slow thread from delaying the rest.
constexpr int64_t kSerialWork = 1 << 15;    // A smaller product takes less time than waking the threads.
constexpr int64_t kExpertFloats = 8 << 20;  // Bounds the activations between an expert's two products.

// One task's part of the result. Its first output is the first of a panel.
struct Tile {
  int64_t token, tokens, output, outputs;

  Matrix of(const Matrix& result) const { return result.block(token, output, tokens, outputs); }
};

// Cuts a result into tiles of nearly equal size, with at most `band` tokens and about `widest` outputs each.
// Their number is a multiple of the thread count where possible.
class Tiling {
 public:
  Tiling(int64_t tokens, int64_t outputs, int64_t band, int64_t widest, int64_t threads)
      : tokens_(tokens),
        outputs_(outputs),
        band_(band),
        down_(ceil_div(tokens, band)),
        panels_(ceil_div(outputs, kPanelColumns)),
        across_(std::min(panels_, round_up(ceil_div(outputs, widest), threads / std::gcd(threads, down_)))) {}

  int64_t count() const { return down_ * across_; }

  // Consecutive tiles use the same weights, which are then read from memory only once.
  Tile operator[](int64_t index) const {
    const int64_t token = index % down_ * band_;
    const int64_t part = index / down_;
    const int64_t begin = part * panels_ / across_ * kPanelColumns;
    const int64_t end = std::min(outputs_, (part + 1) * panels_ / across_ * kPanelColumns);
    return {token, std::min(band_, tokens_ - token), begin, end - begin};
  }

 private:
  int64_t tokens_, outputs_, band_, down_, panels_, across_;
};

// `outputs` is the width of the result, which is half of the weight's outputs in a gated product.
Tiling tile_product(int64_t tokens, int64_t outputs, const PackedMatrix& weight) {
  // Quantized tokens are smaller, and int4 codes are unpacked once for each band.
  const int64_t most = weight.quant_config ? 3 * kTileTokens : kTileTokens;
  const int64_t band = std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), kStripRows));
  const int64_t widest = std::min(kTileSums / band, kTileWeights / weight.inputs) * outputs / weight.outputs;
  const bool small = tokens * weight.outputs * weight.inputs < kSerialWork;
  return {tokens, outputs, band, std::max(widest, kPanelColumns), small ? 1 : thread_count()};
}

// The result is valid until this thread's next call.
TokenRows rows_for(const PackedMatrix& weight, const Matrix& x) {
  thread_local Scratch scratch;
  return prepare_tokens(x, weight, scratch);
}

// Multiplies x by a range of outputs that need not start on a panel. The result is a view of `scratch`.
Matrix multiply(const TokenRows& x, const PackedMatrix& weight, int64_t first, int64_t outputs,
                Scratch& scratch, Array upcoming = {}) {
  const int64_t skipped = first % kPanelColumns;
  const Matrix sums = scratch.matrix(x.count, round_up(skipped + outputs, kPanelColumns));
  multiply_panels(x, weight, first - skipped, sums, upcoming);
  return sums.block(0, skipped, x.count, outputs);
}

void linear_tile(const TokenRows& x, const PackedMatrix& weight, const float* bias, const Tile& tile,
                 const Matrix& out) {
  thread_local Scratch scratch;
  const Matrix sums = multiply(x.part(tile.token, tile.tokens), weight, tile.output, tile.outputs, scratch);
  for (int64_t row = 0; row < tile.tokens; ++row) {
    const float* from = row_of(sums, row);
    const Array to = tile.of(out).at(row);
    for_each_vector(tile.outputs, [&](auto d, int64_t i) HWY_ATTR {
      const auto sum = hn::LoadU(d, from + i);
      store(bias == nullptr ? sum : hn::Add(sum, hn::LoadU(d, bias + tile.output + i)), d, to, i);
    });
  }
}

// Adds `bias` to every row, unless it is null.
void add_bias(const Matrix& sums, const float* bias, int64_t first_output) {
  for (int64_t row = 0; bias != nullptr && row < sums.rows; ++row) {
    float* values = row_of(sums, row);
    for_each_vector(sums.columns, [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, values + i), hn::LoadU(d, bias + first_output + i)), d, values + i);
    });
  }
}

// Copies the even columns of `pairs` to `even`, and the odd ones to `odd`.
void deinterleave(const Matrix& pairs, const Matrix& even, const Matrix& odd) {
  for (int64_t row = 0; row < pairs.rows; ++row) {
    for_each_vector(even.columns, [&](auto d, int64_t i) HWY_ATTR {
      auto first = hn::Zero(d), second = hn::Zero(d);
      hn::LoadInterleaved2(d, row_of(pairs, row) + 2 * i, first, second);
      hn::StoreU(first, d, row_of(even, row) + i);
      hn::StoreU(second, d, row_of(odd, row) + i);
    });
  }
}

// The first half of an MLP, which does not read `mlp.down`.
void gated_tile(const TokenRows& x, const Expert& mlp, const Tile& tile, const Matrix& out) {
  thread_local Scratch gate_scratch, up_scratch, pair_scratch;
  const auto project = [&](int64_t first, int64_t outputs, Scratch& scratch, Array upcoming = {}) HWY_ATTR {
    const Matrix sums =
        multiply(x.part(tile.token, tile.tokens), mlp.gate_up, first, outputs, scratch, upcoming);
    add_bias(sums, mlp.gate_up_bias, first);
    return sums;
  };
  const int64_t first_up = out.columns + tile.output;
  const Matrix gate = mlp.interleaved
                          ? gate_scratch.matrix(tile.tokens, tile.outputs)
                          : project(tile.output, tile.outputs, gate_scratch, mlp.gate_up.panel(first_up));
  const Matrix up = mlp.interleaved ? up_scratch.matrix(tile.tokens, tile.outputs)
                                    : project(first_up, tile.outputs, up_scratch);
  if (mlp.interleaved) deinterleave(project(2 * tile.output, 2 * tile.outputs, pair_scratch), gate, up);
  for (int64_t row = 0; row < tile.tokens; ++row) {
    gate_block(mlp.glu, tile.outputs, {row_of(gate, row)}, {row_of(up, row)}, {row_of(tile.of(out), row)});
  }
}

void announce(const PackedMatrix& weight) {
  announce_read({static_cast<const std::byte*>(weight.values.data),
                 static_cast<size_t>(weight.panels() * weight.panel_bytes())});
}

void linear(const Matrix& x, const PackedMatrix& weight, const float* bias, const Matrix& out) {
  const Tiling tiles = tile_product(x.rows, out.columns, weight);
  const TokenRows rows = rows_for(weight, x);
  announce(weight);
  parallel_for(tiles.count(), [&](int64_t i) { linear_tile(rows, weight, bias, tiles[i], out); });
}

void gated_linear(const Matrix& x, const PackedMatrix& gate_up, Activation activation, const Matrix& out) {
  const Tiling tiles = tile_product(x.rows, out.columns, gate_up);
  const TokenRows rows = rows_for(gate_up, x);
  announce(gate_up);
  const Expert mlp{.gate_up = gate_up, .glu = activation};
  parallel_for(tiles.count(), [&](int64_t i) { gated_tile(rows, mlp, tiles[i], out); });
}

// The (token, expert) pairs, sorted by expert.
struct Pairs {
  struct Group {
    const Expert* expert;
    int64_t first, count;
  };
  std::vector<Group> groups;    // One for each expert that has tokens.
  std::vector<int64_t> tokens;  // The token of each pair.
  std::vector<int64_t> places;  // The index of the pair for each entry of the routes.
};

Pairs sort_pairs(std::span<const Expert> experts, const Routes& routes, int64_t tokens) {
  const int64_t count = tokens * routes.per_token;
  std::vector<int64_t> next(experts.size());
  for (int64_t i = 0; i < count; ++i) ++next[routes.experts[i]];
  Pairs pairs{.tokens = std::vector<int64_t>(count), .places = std::vector<int64_t>(count)};
  int64_t first = 0;
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    if (next[expert] > 0) pairs.groups.push_back({&experts[expert], first, next[expert]});
    first += std::exchange(next[expert], first);
  }
  for (int64_t i = 0; i < count; ++i) {
    pairs.places[i] = next[routes.experts[i]]++;
    pairs.tokens[pairs.places[i]] = i / routes.per_token;
  }
  return pairs;
}

// Computes the gated product of every pair.
void expand_pairs(const TokenRows& x, const Pairs& pairs, const Matrix& hidden) {
  std::vector<std::pair<Pairs::Group, Tile>> tasks;
  for (const Pairs::Group& group : pairs.groups) {
    const Tiling tiles = tile_product(group.count, hidden.columns, group.expert->gate_up);
    for (int64_t i = 0; i < tiles.count(); ++i) tasks.emplace_back(group, tiles[i]);
  }
  parallel_for(std::ssize(tasks), [&](int64_t i) {
    const auto& [group, tile] = tasks[i];
    gated_tile({x.values, x.stride, group.count, &pairs.tokens[group.first]}, *group.expert, tile,
               hidden.block(group.first, 0, group.count, hidden.columns));
  });
}

// Computes the down projection for one range of outputs. The same task handles every expert, so it can sum
// each token's results without synchronizing.
void contract_pairs(const TokenRows& hidden, const Pairs& pairs, const Routes& routes, const Tile& tile,
                    const Matrix& out) {
  thread_local Scratch scratch;
  const Matrix sums = scratch.matrix(hidden.count, round_up(tile.outputs, kPanelColumns));
  for (auto group = pairs.groups.begin(); group != pairs.groups.end(); ++group) {
    const Array upcoming =
        group + 1 == pairs.groups.end() ? Array() : group[1].expert->down.panel(tile.output);
    multiply_panels(hidden.part(group->first, group->count), group->expert->down, tile.output,
                    sums.block(group->first, 0, group->count, sums.columns), upcoming);
    add_bias(sums.block(group->first, 0, group->count, tile.outputs), group->expert->down_bias, tile.output);
  }
  for (int64_t token = 0; token < out.rows; ++token) {
    float* to = row_of(tile.of(out), token);
    std::fill_n(to, tile.outputs, 0.0F);
    for (int64_t route = token * routes.per_token; route < (token + 1) * routes.per_token; ++route) {
      const float* from = row_of(sums, pairs.places[route]);
      const float weight = routes.weights[route];
      for_each_vector(tile.outputs, [&](auto d, int64_t i) HWY_ATTR {
        hn::StoreU(hn::MulAdd(hn::LoadU(d, from + i), hn::Set(d, weight), hn::LoadU(d, to + i)), d, to + i);
      });
    }
  }
}

void mix_batch(const Matrix& x, std::span<const Expert> experts, const Routes& routes, const Matrix& out) {
  constexpr int64_t kWidest = 128;
  thread_local Scratch scratch;
  const Pairs pairs = sort_pairs(experts, routes, x.rows);
  const Matrix hidden = scratch.matrix(std::ssize(pairs.tokens), experts[0].down.inputs);
  expand_pairs(rows_for(experts[0].gate_up, x), pairs, hidden);
  const TokenRows rows = rows_for(experts[0].down, hidden);
  const Tiling tiles(x.rows, out.columns, x.rows, kWidest, thread_count());
  parallel_for(tiles.count(), [&](int64_t i) { contract_pairs(rows, pairs, routes, tiles[i], out); });
}

void mix_experts(const Matrix& x, std::span<const Expert> experts, const Routes& routes, const Matrix& out) {
  // Each pair also takes room in every thread's sums, hence the lower bound on its width.
  const int64_t floats_per_token = routes.per_token * std::max<int64_t>(experts[0].down.inputs, 1024);
  const int64_t batch = ceil_div(x.rows, ceil_div(x.rows * floats_per_token, kExpertFloats));
  for (int64_t token = 0; token < x.rows; token += batch) {
    const int64_t tokens = std::min(batch, x.rows - token);
    const int64_t route = token * routes.per_token;
    mix_batch(x.block(token, 0, tokens, x.columns), experts,
              {routes.experts + route, routes.weights + route, routes.per_token},
              out.block(token, 0, tokens, out.columns));
  }
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(linear);
HWY_EXPORT(gated_linear);
HWY_EXPORT(mix_experts);

void linear(const Matrix& x, const PackedMatrix& weight, const float* bias, const Matrix& out) {
  if (out.rows > 0 && out.columns > 0) HWY_DYNAMIC_DISPATCH(linear)(x, weight, bias, out);
}

void gated_linear(const Matrix& x, const PackedMatrix& gate_up, Activation activation, const Matrix& out) {
  if (out.rows > 0 && out.columns > 0) HWY_DYNAMIC_DISPATCH(gated_linear)(x, gate_up, activation, out);
}

void mix_experts(const Matrix& x, std::span<const Expert> experts, const Routes& routes, const Matrix& out) {
  if (out.rows > 0 && out.columns > 0) HWY_DYNAMIC_DISPATCH(mix_experts)(x, experts, routes, out);
}

}  // namespace shoal::kernels
#endif
