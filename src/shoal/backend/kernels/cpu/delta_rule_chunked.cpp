// The delta rule for a chunk of tokens at once, as matrix products. With the tokens as rows, let γ_i be the
// decay from the chunk's start through token i, D_ij the decay from token j to token i, and δ the last row
// of D. With P = QKᵀ ⊙ D, and M = KKᵀ ⊙ D without its diagonal:
//   E = V − diag(γ) K S − M U   and   U = diag(β) E,   solved row by row
//   O = diag(γ) Q S + P U
//   S ← γ_last S + Kᵀ diag(δ) U
// Q enters O just as −K enters E. So the two are stacked in one matrix, and most products serve both.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "shoal/backend/kernels/cpu/delta_rule.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/delta_rule_chunked.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// The work within a chunk grows with its length, and the work on the state does not shrink, so chunks are
// short. Head sizes and a sequence's last chunk are padded with zeros to multiples of this.
constexpr int64_t kChunk = 32;
constexpr int64_t kSavedEvery = ChunkedDeltaRule::kSavedEvery;
constexpr int64_t kChunksPerSave = kSavedEvery / kChunk;

// out = diag(row_factors) a b + scale * addend. Either pointer may be null. The addend has out's stride.
struct Terms {
  const float* row_factors = nullptr;
  const Matrix* addend = nullptr;
  float scale = 1;
};

// Unlike gemm, it packs nothing, since these operands are small, padded and already in the cache.
HWY_NOINLINE void multiply(const Matrix a, const Matrix b, const Matrix out, const Terms terms = {}) {
  constexpr int64_t kRows = kHas32Registers ? 8 : 4, kVectors = 2;
  const Wide d;
  for (int64_t column = 0; column < out.columns; column += kVectors * kLanes) {
    for (int64_t row = 0; row < out.rows; row += kRows) {
      const float* left = row_of(a, row);
      const float* right = row_of(b, 0) + column;
      MicroTile<kRows, kVectors> tile;
      for (int64_t k = 0; k < a.columns; ++k, left += a.column_stride, right += b.row_stride) {
        tile.add([&](int64_t i) { return left[i * a.row_stride]; },
                 [&](int64_t j) HWY_ATTR { return hn::Load(d, right + j); });
      }
      float* to = row_of(out, row) + column;
      const float* addend = terms.addend == nullptr ? nullptr : row_of(*terms.addend, row) + column;
      tile.for_each([&](int64_t i, int64_t j, Vector sum) HWY_ATTR {
        const int64_t at = i * out.row_stride + j;
        if (terms.row_factors != nullptr) sum = hn::Mul(sum, hn::Set(d, terms.row_factors[row + i]));
        if (addend != nullptr) sum = hn::MulAdd(hn::Load(d, addend + at), hn::Set(d, terms.scale), sum);
        hn::Store(sum, d, to + at);
      });
    }
  }
}

// One step of a triangular solve: adds the product of `factors`, which is a single row, with `rows`.
void add_combination(const Matrix factors, const Matrix rows, float* to) {
  const Wide d;
  const float* left = row_of(factors, 0);
  for (int64_t column = 0; column < rows.columns; column += kChunk) {
    const float* right = row_of(rows, 0) + column;
    MicroTile<1, kChunk / kLanes> tile;
    for (int64_t k = 0; k < rows.rows; ++k) {
      tile.add([&](int64_t) { return left[k * factors.column_stride]; },
               [&](int64_t j) HWY_ATTR { return hn::Load(d, right + k * rows.row_stride + j); });
    }
    tile.for_each([&](int64_t, int64_t j, Vector sum) HWY_ATTR {
      hn::Store(hn::Add(hn::Load(d, to + column + j), sum), d, to + column + j);
    });
  }
}

Matrix rows_of(const Matrix& matrix, int64_t first, int64_t count) {
  return matrix.block(first, 0, count, matrix.columns);
}
Matrix upper_half(const Matrix& stacked) { return rows_of(stacked, 0, kChunk); }
Matrix lower_half(const Matrix& stacked) { return rows_of(stacked, kChunk, kChunk); }

void scale_rows(const Matrix& from, const float* factors, const Matrix& to) {
  for (int64_t row = 0; row < from.rows; ++row)
    scale_into(from.at(row), factors[row], to.at(row), from.columns);
}

void multiply_elements(const Matrix& factors, const Matrix& values) {
  for (int64_t row = 0; row < values.rows; ++row)
    multiply_by(row_of(factors, row), row_of(values, row), values.columns);
}

// Copies a matrix to the top left of a larger one, and zeroes the rest.
void pad_into(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    const int64_t copied = row < from.rows ? from.columns : 0;
    if (copied > 0) convert(from.at(row), to.at(row), copied);
    std::fill(row_of(to, row) + copied, row_of(to, row) + to.columns, 0.0F);
  }
}

void crop_into(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < to.rows; ++row) convert(from.at(row), to.at(row), to.columns);
}

// One value head of one sequence.
class Head {
 public:
  Head(const ChunkedDeltaRule& rule, int64_t task)
      : rule_(rule),
        heads_(rule.heads),
        sequence_(rule.sequences[task / heads_.value_heads]),
        head_(task % heads_.value_heads) {}

  void forward(const Matrix& out) {
    const Matrix state = allocate(key_dim_, value_dim_);
    const Matrix errors = allocate(kChunk, value_dim_), outputs = allocate(kChunk, value_dim_);
    pad_into({}, state);
    for (int64_t begin = sequence_.begin; begin < sequence_.end; begin += kChunk) {
      if (begin > sequence_.begin && (begin - sequence_.begin) % kSavedEvery == 0)
        crop_into(state, saved(begin));
      load_chunk(begin, /*with_queries=*/true);
      solve(state, errors);
      multiply(upper_half(stacked_), state, outputs, {start_decays_.data()});
      multiply(upper_half(scores_), updates_, outputs, {.addend = &outputs});
      crop_into(outputs, own(out, heads_.value_dim));
      if (begin + kChunk < sequence_.end) advance(state, state);
    }
  }

  void backward(const DeltaRuleGradients& gradients) {
    std::array<Matrix, kChunksPerSave> states, errors;
    for (Matrix& state : states) state = allocate(key_dim_, value_dim_);
    for (Matrix& error : errors) error = allocate(kChunk, value_dim_);
    const Gradients of{.state = allocate(key_dim_, value_dim_),
                       .results = allocate(2 * kChunk, value_dim_),
                       .scores = allocate(2 * kChunk, kChunk),
                       .stacked = allocate(2 * kChunk, key_dim_),
                       .written_keys = allocate(kChunk, key_dim_),
                       .transposed_updates = allocate(value_dim_, kChunk),
                       .transposed_state = allocate(value_dim_, key_dim_)};
    pad_into({}, of.state);
    const int64_t last =
        sequence_.begin + round_up(sequence_.end - sequence_.begin, kSavedEvery) - kSavedEvery;
    for (int64_t first = last; first >= sequence_.begin; first -= kSavedEvery) {
      const int64_t chunks = std::min(kChunksPerSave, ceil_div(sequence_.end - first, kChunk));
      pad_into(first == sequence_.begin ? Matrix() : saved(first), states[0]);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        load_chunk(first + chunk * kChunk, /*with_queries=*/false);
        solve(states[chunk], errors[chunk]);
        if (chunk + 1 < chunks) advance(states[chunk], states[chunk + 1]);
      }
      for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
        load_chunk(first + chunk * kChunk, /*with_queries=*/true);
        scale_rows(errors[chunk], betas_.data(), updates_);
        solve_backward(errors[chunk], of, gradients);
        products_backward(states[chunk], of);
        decays_backward(states[chunk], of, own(gradients.log_decay, 1));
        queries_and_keys_backward(of, gradients);
        if (begin_ > sequence_.begin) state_backward(of);
      }
    }
  }

 private:
  // Each is the gradient of what it is named after, apart from the two transposes.
  struct Gradients {
    Matrix state;
    Matrix results;  // O above E.
    Matrix scores;
    Matrix stacked;  // Here the keys only read the state and the earlier tokens.
    Matrix written_keys;
    Matrix transposed_updates, transposed_state;
  };

  // The rows are a cache line longer than they need be, so that a column spreads over all the cache's sets.
  Matrix allocate(int64_t rows, int64_t columns) {
    thread_local std::vector<Scratch> buffers;
    if (allocated_ == buffers.size()) buffers.emplace_back();
    const int64_t stride = columns + kCacheLine / sizeof(float);
    return {{buffers[allocated_++].floats(rows * stride)}, rows, columns, stride};
  }

  // The state before this token. Two tokens that have one are at least kSavedEvery apart, so no two share a
  // row.
  Matrix saved(int64_t token) const {
    float* all = rule_.saved_states + (token / kSavedEvery - 1) * heads_.state_size();
    return {{all + head_ * heads_.key_dim * heads_.value_dim}, heads_.key_dim, heads_.value_dim};
  }

  // The current chunk's part of a matrix that has `width` columns for each value head.
  Matrix own(const Matrix& all, int64_t width) const {
    return all.block(begin_, head_ * width, count_, width);
  }

  // The two triangular solves call these for each row, which spreads the requests over time.
  void prefetch_inputs(int64_t token) const {
    if (token >= sequence_.end) return;
    prefetch_values(rule_.qkv.at(token, heads_.query_of(head_)), heads_.key_dim);
    prefetch_values(rule_.qkv.at(token, heads_.key_of(head_)), heads_.key_dim);
    prefetch_values(rule_.qkv.at(token, heads_.value_of(head_)), heads_.value_dim);
  }

  // What the current chunk is about to write, and what the one before it reads.
  void prefetch_gradients(int64_t row, const DeltaRuleGradients& gradients) const {
    prefetch_values(own(gradients.queries, heads_.key_dim).at(row), heads_.key_dim);
    prefetch_values(own(gradients.keys, heads_.key_dim).at(row), heads_.key_dim);
    prefetch_values(own(gradients.values, heads_.value_dim).at(row), heads_.value_dim);
    if (begin_ == sequence_.begin) return;
    prefetch_values(own(gradients.out, heads_.value_dim).at(row - kChunk), heads_.value_dim);
    prefetch_inputs(begin_ - kChunk + row);
  }

  void load_chunk(int64_t begin, bool with_queries) {
    begin_ = begin;
    count_ = std::min(kChunk, sequence_.end - begin);
    const int64_t first_row = with_queries ? 0 : kChunk, rows = 2 * kChunk - first_row;
    if (with_queries) load_normalized(heads_.query_of(head_), heads_.key_dim, 0);
    load_normalized(heads_.key_of(head_), 1, kChunk);
    load_gates();
    transpose_into(lower_half(stacked_).transposed(), row_of(transposed_keys_, 0),
                   transposed_keys_.row_stride);
    multiply(rows_of(stacked_, first_row, rows), transposed_keys_, rows_of(scores_, first_row, rows));
    multiply_elements(rows_of(decays_, first_row, rows), rows_of(scores_, first_row, rows));
  }

  // Scales each row to a length of 1 / √divisor.
  void load_normalized(int64_t column, float divisor, int64_t first_row) {
    const Matrix rows = rows_of(stacked_, first_row, kChunk);
    pad_into(rule_.qkv.block(begin_, column, count_, heads_.key_dim), rows);
    float* factors = &length_factors_[first_row];
    for (int64_t row = 0; row < kChunk; ++row) {
      factors[row] =
          1 / std::sqrt((dot(rows.at(row), rows.at(row), key_dim_) + kUnitLengthEpsilon) * divisor);
    }
    scale_rows(rows, factors, rows);
  }

  // Each row of D is the previous one times the token's decay, so no sums of logarithms cancel.
  void load_gates() {
    std::array<float, kChunk> row{};
    float from_start = 1;
    for (int64_t i = 0; i < kChunk; ++i) {
      const float decay = i < count_ ? std::exp(row_of(rule_.log_decay, begin_ + i)[head_]) : 1;
      betas_[i] = i < count_ ? row_of(rule_.beta, begin_ + i)[head_] : 0;
      from_start = from_start * decay < kSmallestDecay ? 0 : from_start * decay;
      start_decays_[i] = from_start;
      start_decays_[kChunk + i] = -from_start;
      static_assert(kChunk % kLanes == 0);
      const Wide d;
      for (int64_t j = 0; j < kChunk; j += kLanes) {
        auto decayed = hn::Mul(hn::LoadU(d, &row[j]), hn::Set(d, decay));
        decayed = hn::IfThenZeroElse(hn::Lt(decayed, hn::Set(d, kSmallestDecay)), decayed);
        hn::StoreU(hn::Neg(decayed), d, row_of(decays_, kChunk + i) + j);
        decayed = hn::IfThenElse(hn::Eq(hn::Iota(d, j), hn::Set(d, i)), hn::Set(d, 1.0F), decayed);
        hn::StoreU(decayed, d, &row[j]);
        hn::StoreU(decayed, d, row_of(decays_, i) + j);
      }
    }
  }

  const float* end_decays() const { return row_of(decays_, kChunk - 1); }  // δ
  float chunk_decay() const { return start_decays_[kChunk - 1]; }

  // Computes E and U.
  void solve(const Matrix& state, const Matrix& errors) {
    pad_into(rule_.qkv.block(begin_, heads_.value_of(head_), count_, heads_.value_dim), errors);
    multiply(lower_half(stacked_), state, errors, {&start_decays_[kChunk], &errors});
    for (int64_t i = 0; i < kChunk; ++i) {
      prefetch_inputs(begin_ + kChunk + i);
      add_combination(rows_of(scores_, kChunk + i, 1), rows_of(updates_, 0, i), row_of(errors, i));
      scale_into(errors.at(i), betas_[i], updates_.at(i), value_dim_);
    }
  }

  // Computes the state after the chunk, and leaves U scaled.
  void advance(const Matrix& state, const Matrix& next) {
    scale_rows(updates_, end_decays(), updates_);
    multiply(lower_half(stacked_).transposed(), updates_, next, {.addend = &state, .scale = chunk_decay()});
  }

  // Solves the transposed system for the gradient of E, which is also that of V.
  void solve_backward(const Matrix& errors, const Gradients& of, const DeltaRuleGradients& gradients) const {
    const Matrix of_outputs = upper_half(of.results), of_errors = lower_half(of.results);
    pad_into(own(gradients.out, heads_.value_dim), of_outputs);
    multiply(lower_half(stacked_), of.state, of_errors, {end_decays()});
    multiply(upper_half(scores_).transposed(), of_outputs, of_errors, {.addend = &of_errors});
    // A row holds the gradient of U until β scales it.
    for (int64_t i = count_ - 1; i >= 0; --i) {
      prefetch_gradients(i, gradients);
      add_combination(lower_half(scores_).transposed().block(i, i + 1, 1, count_ - i - 1),
                      rows_of(of_errors, i + 1, count_ - i - 1), row_of(of_errors, i));
      row_of(gradients.beta, begin_ + i)[head_] = dot(of_errors.at(i), errors.at(i), value_dim_);
      scale_into(of_errors.at(i), betas_[i], of_errors.at(i), value_dim_);
    }
    crop_into(of_errors, own(gradients.values, heads_.value_dim));
  }

  // The gradients of the scores, and those that reach the queries and keys through the states.
  void products_backward(const Matrix& state, const Gradients& of) const {
    const auto transposed = [](const Matrix& matrix, const Matrix& to) HWY_ATTR {
      transpose_into(matrix.transposed(), row_of(to, 0), to.row_stride);
      return to;
    };
    multiply(of.results, transposed(updates_, of.transposed_updates), of.scores);
    multiply(of.results, transposed(state, of.transposed_state), of.stacked, {start_decays_.data()});
    multiply(updates_, transposed(of.state, of.transposed_state), of.written_keys, {end_decays()});
  }

  // A token's decay scales every path that crosses it: from the first state or an earlier token, to the last
  // state or a token that is not earlier. Its gradient is summed over just those paths. A difference of
  // running sums would be shorter to write, but would lose all the digits of a head that forgets quickly.
  void decays_backward(const Matrix& state, const Gradients& of, const Matrix& of_log_decay) const {
    float to_last_state = 0;
    for (int64_t row = 0; row < key_dim_; ++row)
      to_last_state += dot(state.at(row), of.state.at(row), value_dim_);
    to_last_state *= chunk_decay();
    for (int64_t i = 0; i < count_; ++i) {
      *row_of(of_log_decay, i) = to_last_state;
      to_last_state += dot(stacked_.at(kChunk + i), of.written_keys.at(i), key_dim_);
    }
    float from_first_state = 0;
    std::array<float, kChunk> from_token{};
    for (int64_t i = count_ - 1; i >= 0; --i) {
      for (const int64_t row : {i, kChunk + i}) {
        from_first_state += dot(stacked_.at(row), of.stacked.at(row), key_dim_);
        for_each_vector(kChunk, [&](auto d, int64_t j) HWY_ATTR {
          const auto path = hn::Mul(load(d, scores_.at(row), j), load(d, of.scores.at(row), j));
          hn::StoreU(hn::Add(hn::LoadU(d, &from_token[j]), path), d, &from_token[j]);
        });
      }
      *row_of(of_log_decay, i) +=
          std::accumulate(from_token.begin(), from_token.begin() + i, from_first_state);
    }
  }

  void queries_and_keys_backward(const Gradients& of, const DeltaRuleGradients& gradients) const {
    multiply_elements(decays_, of.scores);
    multiply(of.scores, lower_half(stacked_), of.stacked, {.addend = &of.stacked});
    multiply(of.scores.transposed(), stacked_, of.written_keys, {.addend = &of.written_keys});
    for (int64_t i = 0; i < count_; ++i) {
      const Array of_key = of.stacked.at(kChunk + i);
      for_each_vector(key_dim_, [&](auto d, int64_t j) HWY_ATTR {
        store(hn::Add(load(d, of_key, j), load(d, of.written_keys.at(i), j)), d, of_key, j);
      });
      normalize_backward(i, heads_.key_dim, of, own(gradients.queries, heads_.key_dim).at(i));
      normalize_backward(kChunk + i, 1, of, own(gradients.keys, heads_.key_dim).at(i));
    }
  }

  // Only the part of a gradient that is orthogonal to its vector passes through the normalization.
  void normalize_backward(int64_t row, float divisor, const Gradients& of, const Array to) const {
    const Array vector = stacked_.at(row), gradient = of.stacked.at(row);
    const float along = dot(vector, gradient, key_dim_) * divisor, factor = length_factors_[row];
    for_each_vector(heads_.key_dim, [&](auto d, int64_t j) HWY_ATTR {
      const auto across = hn::NegMulAdd(load(d, vector, j), hn::Set(d, along), load(d, gradient, j));
      store(hn::Mul(across, hn::Set(d, factor)), d, to, j);
    });
  }

  // Moves the state's gradient from the end of the chunk to its start.
  void state_backward(const Gradients& of) const {
    scale_rows(of.results, start_decays_.data(), of.results);
    multiply(stacked_.transposed(), of.results, of.state, {.addend = &of.state, .scale = chunk_decay()});
  }

  const ChunkedDeltaRule& rule_;
  const DeltaHeads& heads_;
  const SequenceState& sequence_;
  int64_t head_;
  int64_t key_dim_ = round_up(heads_.key_dim, kChunk), value_dim_ = round_up(heads_.value_dim, kChunk);
  size_t allocated_ = 0;

  // The current chunk.
  int64_t begin_ = 0, count_ = 0;
  Matrix stacked_ = allocate(2 * kChunk, key_dim_);  // Q above K.
  Matrix transposed_keys_ = allocate(key_dim_, kChunk);
  Matrix decays_ = allocate(2 * kChunk, kChunk);  // D above −D, which lacks its diagonal.
  Matrix scores_ = allocate(2 * kChunk, kChunk);  // P above −M.
  Matrix updates_ = allocate(kChunk, value_dim_);
  std::array<float, 2 * kChunk> start_decays_{};    // γ, then −γ.
  std::array<float, 2 * kChunk> length_factors_{};  // What normalized the rows of Q and K.
  std::array<float, kChunk> betas_{};
};

void chunked_delta_rule(const ChunkedDeltaRule& rule, const Matrix& out) {
  parallel_for(std::ssize(rule.sequences) * rule.heads.value_heads,
               [&](int64_t task) { Head(rule, task).forward(out); });
}

void chunked_delta_rule_backward(const ChunkedDeltaRule& rule, const DeltaRuleGradients& gradients) {
  parallel_for(std::ssize(rule.sequences) * rule.heads.value_heads,
               [&](int64_t task) { Head(rule, task).backward(gradients); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(chunked_delta_rule);
HWY_EXPORT(chunked_delta_rule_backward);

void chunked_delta_rule(const ChunkedDeltaRule& rule, const Matrix& out) {
  HWY_DYNAMIC_DISPATCH(chunked_delta_rule)(rule, out);
}

void chunked_delta_rule_backward(const ChunkedDeltaRule& rule, const DeltaRuleGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(chunked_delta_rule_backward)(rule, gradients);
}

}  // namespace shoal::kernels
#endif
