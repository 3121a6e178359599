#pragma once

#include <string>

#include "shoal/nn/mlp.h"

namespace shoal::nn {

// The names under a layer of the router and of the experts' tensors.
struct ExpertNames {
  std::string router = "mlp.gate";
  std::string module = "mlp.experts.";
  MlpNames each;         // The modules under each expert's index.
  bool stacked = false;  // If set, `each` instead names two 3-D tensors that hold all the experts.
};

struct ExpertsSpec {
  int64_t count = 0;
  int64_t intermediate_size = 0;
  ops::Glu activation;

  // These three describe gpt-oss, and need stacked experts.
  bool bias = false;         // Each stack has biases [experts, outputs], named like it with "_bias" appended.
  bool transposed = false;   // The stacks are [experts, inputs, outputs].
  bool interleaved = false;  // The gate's outputs are the even ones, and the up projection's the odd ones.
};

// The routed experts of one layer, each a gated MLP. Under tensor parallelism a rank has a slice of every
// expert.
class Experts {
 public:
  Experts(const Scope& scope, const ExpertNames& names, const ExpertsSpec& spec);

  // For each token, the weighted sum of its experts' outputs.
  at::Tensor operator()(const at::Tensor& x, const ops::Routing& routing,
                        const ForwardContext& context) const;

  // Adds their tensor-parallel region and their memory use, for tokens that each visit `top_k` experts.
  void describe(Description& description, int64_t top_k) const;

 private:
  // These three return this rank's term of the sum over the tensor-parallel ranks. In generation,
  // mix_grouped takes each token's adapter.
  at::Tensor mix_in_generation(const at::Tensor& x, const ops::Routing& routing,
                               const ForwardContext& context) const;
  at::Tensor mix_packed(const at::Tensor& x, const ops::Routing& routing) const;
  at::Tensor mix_grouped(const at::Tensor& x, const ops::Routing& routing, const ForwardContext& context,
                         const std::vector<AdapterId>& adapters = {}) const;

  // Every rank holds the whole bias of the down projection, so only one may add it to its term.
  bool adds_down_bias() const { return down_->spec().split.rank == 0 || !down_->spec().split.cuts(); }

  const TensorGroup& group_;
  ExpertsSpec spec_;
  const Weight* gate_up_;  // These two hold the matrices of all the experts.
  const Weight* down_;
  const Vector* gate_up_bias_ = nullptr;
  const Vector* down_bias_ = nullptr;
};

}  // namespace shoal::nn
