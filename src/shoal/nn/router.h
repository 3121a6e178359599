#pragma once

#include <optional>
#include <string>

#include "shoal/nn/linear.h"

namespace shoal::nn {

struct RouterSpec {
  enum class Scoring {
    Softmax,
    // DeepSeek-V3's. A stored bias, which is not trained, is added to the scores that choose the experts, but
    // not to those that weight them.
    Sigmoid,
  };

  // Gemma 4's two trained vectors, by their names under the layer.
  struct Scales {
    std::string input;  // The weight of an RMSNorm on the input, which is then divided by sqrt(hidden_size).
    float epsilon;
    std::string experts;  // A factor for each expert's routing weight.
  };

  int64_t top_k = 0;
  Scoring scoring = Scoring::Softmax;
  bool renormalize = true;  // The weights of a token's chosen experts are scaled to sum to 1.
  bool bias = false;        // Of the logits.

  // With Sigmoid, the experts form equal groups. A token chooses only within the `top_groups` whose two best
  // scores have the largest sum.
  int64_t groups = 1;
  int64_t top_groups = 1;

  double scale = 1;  // Multiplies the routing weights, after any renormalizing.
  std::optional<Scales> scales;
};

// Chooses and weights each token's experts. It computes in fp32 whatever the weights' dtype, because 16-bit
// logits would often tie. Every tensor-parallel rank holds all of it.
class Router {
 public:
  Router(const Scope& scope, const std::string& name, int64_t num_experts, const RouterSpec& spec);

  ops::Routing operator()(const at::Tensor& x, const ForwardContext& context) const;

  // Adds what it saves for backward, and returns whether that includes the input itself.
  bool describe(Description& description) const;

 private:
  at::Tensor logits(const at::Tensor& x, const ForwardContext& context) const;
  ops::Routing choose_by_softmax(const at::Tensor& logits) const;
  ops::Routing choose_by_sigmoid(const at::Tensor& logits, const ForwardContext& context) const;
  at::Tensor mask_other_groups(const at::Tensor& scores) const;

  RouterSpec spec_;
  int64_t layer_;
  int64_t num_experts_;
  Linear linear_;
  const Vector* correction_bias_ = nullptr;
  const Vector* input_scale_ = nullptr;
  const Vector* expert_scale_ = nullptr;
};

}  // namespace shoal::nn
