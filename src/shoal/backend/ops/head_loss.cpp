#include "shoal/backend/ops/head_loss.h"

#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/kernels/cpu/logits.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/parallel.h"

namespace shoal::ops {
namespace {

// Where the gradient of the logits goes: usually over the logits themselves. If only products that round it
// to bf16 will read it, it takes the first half of each row in that format, which halves what they must load.
at::Tensor gradient_place(const at::Tensor& logits, const OutputLayer& layer) {
  const bool only_multiplied =
      layer.softcap == 0 && layer.bias == nullptr && !layer.sum_parts && !layer.adapt;
  const DType of_weight =
      layer.packed != nullptr ? layer.packed->dtype() : accelerator::dtype_of(layer.weight.value());
  const bool rounded = only_multiplied && accelerator::has_cpu_kernels(logits) &&
                       accelerator::multiplies_bf16() && of_weight == DType::Bf16;
  return rounded ? logits.view(at::kBFloat16).narrow(1, 0, logits.size(1)) : logits;
}

// Returns each row's loss, and writes the gradient of scale x that loss to its gradient_place.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, float temperature, float scale,
                         const at::Tensor& gradient) {
  at::Tensor losses = at::empty({logits.size(0)}, logits.options());
  if (accelerator::has_cpu_kernels(logits)) {
    kernels::cross_entropy(matrix_of(logits), targets.data_ptr<int64_t>(), temperature, scale,
                           losses.data_ptr<float>(), matrix_of(gradient));
    return losses;
  }
  const at::Tensor columns = targets.unsqueeze(1);
  if (temperature != 1) logits.div_(temperature);
  logits.copy_(logits.log_softmax(1));
  losses = -logits.gather(1, columns).squeeze(1);
  logits.exp_()
      .scatter_add_(1, columns, at::full_like(columns, -1, logits.options()))
      .mul_(scale / temperature);
  return losses;
}

// The same, where `logits` holds only this rank's part of the vocabulary.
at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                        float temperature, float scale, const OutputLayer& layer) {
  if (temperature != 1) logits.div_(temperature);
  scale /= temperature;
  const at::Tensor places = (targets - layer.first_id).unsqueeze(1);
  const at::Tensor columns = places.clamp(0, logits.size(1) - 1);
  const at::Tensor is_here = (columns == places).to(at::kFloat);
  const at::Tensor maxima = logits.amax(1, /*keepdim=*/true);
  layer.max_of_parts(maxima);
  const at::Tensor picked = logits.sub_(maxima).gather(1, columns) * is_here;
  const at::Tensor sums = at::stack({logits.exp_().sum(1, /*keepdim=*/true), picked});
  layer.sum_parts(sums);
  logits.mul_(scale / sums[0]).scatter_add_(1, columns, is_here * -scale);
  return (sums[0].log() - sums[1]).squeeze(1);
}

// One chunk's pass through OutputLayer::adapt, with a graph of its own.
struct AdaptedChunk {
  AdaptedChunk(const OutputLayer& layer, const at::Tensor& hidden, const at::Tensor& logits, int64_t first,
               bool trains)
      : inputs(hidden.to(at::kFloat).variable_data().requires_grad_()),
        products(logits.clone().requires_grad_()) {
    const at::AutoGradMode with_graph(trains);
    adapted = layer.adapt(inputs, products, first);
  }

  at::Tensor inputs, products, adapted;
};

}  // namespace

int64_t chunk_tokens(const at::Tensor& hidden) {
  return accelerator::capabilities_for(hidden) == nullptr ? kChunkTokens : kLibraryChunkTokens;
}

HeadLoss head_loss(const at::Tensor& hidden, const OutputLayer& layer, const at::Tensor& targets,
                   std::optional<float> gradient_scale, const LossOptions& options) {
  const at::NoGradGuard no_graph;
  Parameter& weight = layer.weight;
  const int64_t tokens = hidden.size(0);
  HeadLoss result{.sum = at::zeros({}, hidden.options().dtype(at::kDouble)),
                  .log_probs = at::empty({tokens}, hidden.options().dtype(at::kFloat))};
  if (gradient_scale) result.hidden_gradient = at::empty_like(hidden);
  if (tokens == 0) return result;

  const int64_t most = std::min(tokens, chunk_tokens(hidden));
  const int64_t chunk = options.breaks.empty() ? ceil_div(tokens, ceil_div(tokens, most)) : most;
  const layout::Range ids{0, weight.spec().shape[0]};
  const at::Tensor buffer = at::empty({chunk, ids.size()}, hidden.options().dtype(at::kFloat));
  for (int64_t first = 0, count = 0; first < tokens; first += count) {
    count = std::min(chunk, tokens - first);
    if (!options.breaks.empty()) count = std::ranges::upper_bound(options.breaks, first + count)[-1] - first;
    ensure(count > 0, "the loss's breaks are more than a chunk apart");
    const at::Tensor inputs = hidden.narrow(0, first, count);
    at::Tensor logits = buffer.narrow(0, 0, count);
    if (layer.packed != nullptr) {
      layer.packed->forward_into(logits, inputs, ids, /*bias=*/{}, layer.forward.as_generation);
    } else {
      matmul_into(logits, inputs, weight.value().t(), {.may_round = layer.forward.rounds_input});
    }
    std::optional<AdaptedChunk> adapter;
    if (layer.adapt)
      logits.copy_(adapter.emplace(layer, inputs, logits, first, gradient_scale.has_value()).adapted);
    if (layer.bias != nullptr) logits.add_(layer.bias->value());
    const bool capped = layer.softcap > 0;
    const at::Tensor tangents =
        capped ? activate(logits.div_(layer.softcap), Activation::Tanh) : at::Tensor();
    if (capped) logits.copy_(tangents).mul_(layer.softcap);
    const at::Tensor wanted = targets.narrow(0, first, count);
    const float scale = gradient_scale.value_or(0);
    const at::Tensor gradient = gradient_place(logits, layer);
    const at::Tensor losses =
        layer.sum_parts ? vocab_parallel_cross_entropy(logits, wanted, options.temperature, scale, layer)
                        : cross_entropy(logits, wanted, options.temperature, scale, gradient);
    result.sum += losses.sum(at::kDouble);
    const at::Tensor log_probs = result.log_probs.narrow(0, first, count).copy_(losses).neg_();
    if (!gradient_scale) continue;
    // A gradient that is only multiplied leaves the tokens' weights to the products' narrow side.
    at::Tensor weights = options.weigh ? options.weigh(log_probs, first).unsqueeze(1) : at::Tensor();
    if (weights.defined() && gradient.is_same(logits)) logits.mul_(std::exchange(weights, {}));
    if (capped) at::tanh_backward_out(logits, logits, tangents);
    if (layer.bias != nullptr && layer.bias->trainable()) layer.bias->gradient_sink().add_(logits.sum(0));
    if (adapter) {
      run_backward({adapter->adapted}, {logits});
      logits.copy_(adapter->products.grad());
    }
    const at::Tensor input_gradient = result.hidden_gradient.narrow(0, first, count);
    if (layer.packed != nullptr) {
      layer.packed->multiply_transposed_into(input_gradient, gradient, ids, {.may_round = true});
    } else {
      matmul_into(input_gradient, gradient, weight.value(), {.may_round = true});
    }
    if (weights.defined()) input_gradient.mul_(weights);
    if (adapter) input_gradient.add_(adapter->inputs.grad());
    if (weight.trainable()) {
      matmul_into(weight.gradient_sink(), gradient.t(),
                  narrowed_for(weight.value(), weights.defined() ? inputs * weights : inputs),
                  {.accumulate = true, .may_round = true});
    }
  }
  return result;
}

}  // namespace shoal::ops
