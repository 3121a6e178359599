#pragma once

#include "shoal/backend/ops/delta_rule.h"
#include "shoal/nn/linear.h"
#include "shoal/nn/norm.h"

namespace shoal::nn {

class GatedDeltaNet;

struct GatedDeltaNetSpec {
  using Builds = GatedDeltaNet;

  std::string prefix = "linear_attn.";
  ops::DeltaHeads heads;
  int64_t conv_taps = 4;
  NormSpec norm;  // Applied to each value head's output, before the gate z.

  // Qwen3-Next has two input matrices, in_proj_qkvz and in_proj_ba, each with its rows grouped by key head.
  // Otherwise there are four: in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
  bool interleaved = false;
};

// Linear attention by the gated delta rule, after a short convolution. In generation a sequence has a state
// of fixed size in place of a KV cache. Under tensor parallelism a rank has whole heads, as in Attention.
class GatedDeltaNet final : public Module {
 public:
  GatedDeltaNet(const Scope& scope, const GatedDeltaNetSpec& spec);

  at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  struct Projections {
    at::Tensor qkv, z, b, a;
  };

  Projections project(const at::Tensor& x, const ForwardContext& context) const;
  at::Tensor mix_cached(ops::DeltaRule rule, const ops::Tensors& inputs, const at::Tensor& conv_weight,
                        const AttentionMetadata& metadata) const;
  at::Tensor local_conv_weight(const ForwardContext& context) const;
  void describe_memory(Description& description) const;

  GatedDeltaNetSpec spec_;
  int64_t layer_;
  // The two are apart because only the first may be quantized.
  Linear qkvz_, ba_;
  // These three are small, so every rank holds all of them and uses its own heads' part.
  const Vector& conv_weight_;
  const Vector& a_log_;
  const Vector& dt_bias_;
  Norm norm_;
  Linear output_;
  ops::DeltaHeads heads_;  // Those of this rank.
  int64_t first_value_head_;
};

}  // namespace shoal::nn
