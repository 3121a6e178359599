#pragma once

#include <string>
#include <vector>

#include "shoal/nn/description.h"
#include "shoal/nn/parameter_table.h"

namespace shoal::nn {

// The routed experts of one layer, each a gated MLP. Under tensor parallelism, every rank holds a slice of
// every expert.
class Experts {
 public:
  struct Form {
    std::string module;           // The prefix of their names, ending in a dot.
    std::vector<std::string> up;  // The gate and up projections' names, or one name if they are fused.
    std::string down;
    bool stacked;  // Whether each name is one 3-D tensor for all experts, instead of a module of each expert.
    int64_t count;
    int64_t hidden_size;
    int64_t intermediate_size;
  };

  Experts(ParameterTable& table, const Form& form);

  // For each token of x, the weighted sum of the outputs of the experts that it is routed to.
  at::Tensor operator()(const at::Tensor& x, const ops::Routing& routing,
                        const ForwardContext& context) const;

  // Each token visits `top_k` of the experts.
  void describe(Description& description, int64_t top_k) const;

 private:
  at::Tensor mix_for_training(const at::Tensor& x, const ops::Routing& routing) const;

  const TensorGroup& group_;
  int64_t count_;
  const Weight* gate_up_;
  const Weight* down_;
};

}  // namespace shoal::nn
