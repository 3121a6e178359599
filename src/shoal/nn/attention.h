#pragma once

#include "shoal/nn/linear.h"
#include "shoal/nn/norm.h"

namespace shoal::nn {

class Attention;

struct AttentionSpec {
  using Builds = Attention;

  std::string prefix = "self_attn.";
  std::vector<std::string> qkv = {"q_proj", "k_proj", "v_proj"};  // One name if they are fused.
  std::string output = "o_proj";
  bool interleaved_qkv = false;  // A fused matrix holds, for each KV head, its queries, key and value.
  bool transposed = false;       // The matrices are stored as [inputs, outputs].
  bool qkv_bias = false;
  bool output_bias = false;

  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 1;                // Multiplies the scores.
  float softcap = 0;              // Unless it is 0, scaled scores become softcap * tanh(score / softcap).
  std::optional<int64_t> window;  // The sliding window, which includes the query's own position.
  double dropout = 0;             // On the softmax's output.

  std::optional<NormSpec> query_norm, key_norm, value_norm;  // Applied to each head, before RoPE.
  bool norms_span_heads = false;  // The query and key norms cover the whole projection instead.
  float clip_qkv = 0;             // Unless it is 0, it bounds the queries, keys and values after their norms.
  std::shared_ptr<const Rope> rope;  // Null for none. Layers that share it share its tables.
  bool alibi = false;

  // The name of a trained score for each head, which joins the softmax but has no value. Empty for none.
  std::string sinks;

  // The options below need separate matrices for the queries, keys and values.
  bool output_gate = false;       // Each head's query is followed by gates, whose sigmoids scale its output.
  bool values_from_keys = false;  // The values have no matrix, and start as the keys before their norm.
  bool shares_kv = false;         // Later layers read this layer's keys and values.
  std::optional<int64_t> kv_layer;  // The earlier layer whose keys and values it reads in place of its own.
};

// Causal multi-head, grouped-query or multi-query attention. Under tensor parallelism a rank has whole heads.
class Attention final : public Module {
 public:
  Attention(const Scope& scope, const AttentionSpec& spec);

  at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  // Each is [tokens, heads x head_dim], or undefined if the layer does not compute it.
  struct Projected {
    at::Tensor queries, keys, values, gates;
  };

  Projected project(const at::Tensor& x, const ForwardContext& context) const;
  ops::Tensors split_fused(const at::Tensor& qkv) const;
  void normalize(Projected& heads, const ForwardContext& context) const;
  at::Tensor attend(Projected heads, const ForwardContext& context) const;
  at::Tensor attend_cached(const Projected& heads, const ForwardContext& context) const;
  at::Tensor key_bias(const ForwardContext& context) const;
  at::Tensor sinks(const ForwardContext& context) const;
  void require_split_like_kv_layer(int64_t its_kv_heads) const;
  void describe_projections(Description& description) const;
  void describe_memory(Description& description) const;

  AttentionSpec spec_;
  int64_t layer_;
  Linear qkv_;
  std::optional<Norm> query_norm_, key_norm_, value_norm_;
  Linear output_;
  const Vector* sinks_ = nullptr;  // Replicated, like the norms' weights.
  layout::Range local_heads_;      // The query heads of this rank.
  int64_t local_kv_heads_;
  Dropout dropout_;
};

}  // namespace shoal::nn
