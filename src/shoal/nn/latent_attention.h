#pragma once

#include "shoal/nn/linear.h"
#include "shoal/nn/norm.h"

namespace shoal::nn {

class LatentAttention;

struct LatentAttentionSpec {
  using Builds = LatentAttention;

  std::string prefix = "self_attn.";
  bool bias = false;  // On the two down projections and on the output.

  int64_t num_heads = 0;
  std::optional<int64_t> q_lora_rank;  // The width of the queries' own latent, if they have one.
  int64_t kv_lora_rank = 0;            // The width of the latent that keys and values come from.

  // A query or key has `nope_dim` elements without a position, and then `rope_dim` rotated ones.
  int64_t nope_dim = 0, rope_dim = 0, value_dim = 0;

  float scale = 1;     // Multiplies the scores.
  double dropout = 0;  // On the softmax's output.
  NormSpec norm;       // Of both latents.
  std::shared_ptr<const Rope> rope;
};

// DeepSeek's multi-head latent attention. A token has one small latent, from which a matrix expands the keys
// and values of all heads, and one rotated key that all heads share. Training expands them. Generation caches
// only the latent and the rotated key, and attends to those directly (see AbsorbedWeight).
//
// Under tensor parallelism a rank has whole heads, and every rank computes and caches the whole latent.
class LatentAttention final : public Module {
 public:
  LatentAttention(const Scope& scope, const LatentAttentionSpec& spec);

  at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  struct Projected {
    at::Tensor nope_queries, rope_queries;  // [tokens, heads, size]
    at::Tensor latents, rope_keys;          // [tokens, size]
  };

  Projected project(const at::Tensor& x, const ForwardContext& context) const;
  at::Tensor attend(const Projected& parts, const ForwardContext& context) const;
  at::Tensor attend_cached(const Projected& parts, const ForwardContext& context) const;

  LatentAttentionSpec spec_;
  int64_t layer_;
  std::optional<Linear> query_down_;
  std::optional<Norm> query_norm_;
  Linear query_, kv_down_;
  Norm kv_norm_;
  Linear kv_up_, output_;
  layout::Range local_heads_;  // The heads of this rank.
  Dropout dropout_;
};

}  // namespace shoal::nn
