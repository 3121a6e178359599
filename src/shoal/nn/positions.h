#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/ops/functional.h"
#include "shoal/core/layout/range.h"
#include "shoal/nn/fields.h"

// Position encodings.
namespace shoal::nn {

// The part of one sequence that is in a batch. In training that is all of it, or all after a shared prefix.
struct SequenceSpan {
  layout::Range positions;
  // The sequence's length, including prompt tokens that come in later batches. A token beyond it is rotated
  // as if it were the last, as it is when tokens are generated one at a time.
  int64_t length;
};

// The defaults and spellings of RoPE's settings that differ between families.
struct RopeTraits {
  double theta = 1e4;
  std::optional<double> partial_rotary_factor;  // The default "partial_rotary_factor", if the family has one.
  bool old_longrope_names = false;              // "su" and "yarn" mean longrope.
  bool interleaved = false;                     // It rotates adjacent pairs.
  bool scales_queries = false;                  // "llama_4_scaling_beta" applies.
};

// Computes the cosines and sines of rotary position embedding, with any of transformers' scaling types.
class Rope {
 public:
  struct Scaling {
    std::function<double(int64_t pair, int64_t length)> frequency;
    double attention_factor = 1;  // Multiplies the cosines and sines: transformers' attention_factor.
    std::optional<int64_t> changes_after;  // Beyond this sequence length, the frequencies depend on it.
    bool restarts = false;  // They change only once, and generation then recomputes the cached keys.
  };

  // The query at position t is also multiplied by 1 + beta * ln(1 + floor(t / interval)).
  struct QueryScale {
    double beta;
    int64_t interval;
  };

  // Reads config.json in the spelling of transformers 4 or 5. A family whose RoPE differs by layer type names
  // one, such as "full_attention". That is the only type which transformers 4's "rope_theta" and
  // "rope_scaling" reach.
  Rope(const Fields& config, int64_t head_dim, int64_t max_positions, const RopeTraits& traits,
       const std::string& layer_type = "");

  // RoPE's keys, wherever config.json has them.
  const Fields& parameters() const { return parameters_; }

  int64_t pairs() const { return pairs_; }
  const Scaling& scaling() const { return scaling_; }
  bool interleaved() const { return interleaved_; }
  const std::optional<QueryScale>& query_scale() const { return query_scale_; }

  // A scaling that depends on length uses each sequence's own, so the rest of the batch does not affect it.
  ops::Rotation rotation(std::span<const SequenceSpan> spans) const;

 private:
  Fields parameters_;
  int64_t head_dim_;
  int64_t pairs_;
  Scaling scaling_;
  bool interleaved_;
  std::optional<QueryScale> query_scale_;
};

// The positions of a batch's tokens, and the tables that position encodings derive from them. A table is
// computed when a layer first asks for it, and is then shared by all layers with the same settings.
class Positions {
 public:
  Positions() = default;
  explicit Positions(std::vector<SequenceSpan> spans) : spans_(std::move(spans)) {}

  // [tokens]: each token's position in its sequence, plus `offset`.
  at::Tensor ids(int64_t offset) const;

  const ops::Rotation& rotation(const Rope& rope) const;

  // The same, with any QueryScale folded into the cosines and sines.
  const ops::Rotation& query_rotation(const Rope& rope) const;

  // ALiBi's bias on the attention scores: fp32 [num_heads, key positions].
  const at::Tensor& alibi(int64_t num_heads, int64_t head_dim) const;

 private:
  std::vector<SequenceSpan> spans_;
  mutable std::map<const Rope*, ops::Rotation> rotations_, query_rotations_;
  mutable std::map<std::pair<int64_t, int64_t>, at::Tensor> biases_;
};

}  // namespace shoal::nn
