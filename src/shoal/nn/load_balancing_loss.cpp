#include "shoal/nn/load_balancing_loss.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/autograd.h"

namespace shoal::nn {

LoadBalancingLoss::LoadBalancingLoss(double weight, std::span<const int64_t> offsets,
                                     const at::Tensor& supervised)
    : weight_(weight) {
  const at::Tensor lengths = at::tensor(at::IntArrayRef(offsets.data(), offsets.size()), at::kLong).diff();
  sequence_of_token_ = accelerator::upload(at::repeat_interleave(lengths));
  lengths_ = accelerator::upload(lengths).to(at::kFloat).unsqueeze(1);
  supervised_counts_ =
      at::zeros_like(lengths_).index_add_(0, sequence_of_token_.index_select(0, supervised),
                                          at::ones({supervised.size(0), 1}, lengths_.options()));
}

at::Tensor LoadBalancingLoss::observe(int64_t layer, const at::Tensor& probabilities,
                                      const ops::Routing& routing) {
  const at::Tensor chosen = at::zeros_like(probabilities).scatter_(1, routing.experts, 1);
  sums_[layer] = at::zeros({2, lengths_.size(0), probabilities.size(1)}, lengths_.options())
                     .index_add_(1, sequence_of_token_, at::stack({chosen, probabilities.detach()}));
  return ops::attach_backward(routing.weights.detach(), {routing.weights, probabilities},
                              [self = shared_from_this()](const at::Tensor& gradient) {
                                return ops::Tensors{gradient,
                                                    self->slopes_.index_select(0, self->sequence_of_token_)};
                              });
}

at::Tensor LoadBalancingLoss::finish(float gradient_scale) {
  at::Tensor sums = at::zeros_like(sums_.begin()->second);
  for (const auto& [layer, of_layer] : sums_) sums += of_layer;
  const at::Tensor pooled_tokens = lengths_ * std::ssize(sums_);
  const at::Tensor slopes =
      sums[0] / pooled_tokens.square() * supervised_counts_ * (weight_ * static_cast<double>(sums.size(2)));
  slopes_ = slopes * gradient_scale;
  return (slopes * sums[1]).sum(at::kDouble);
}

}  // namespace shoal::nn
