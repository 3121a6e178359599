#pragma once

#include <functional>
#include <optional>
#include <span>

#include "shoal/backend/ops/packed_weight.h"
#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// The tokens in one chunk of the loss. Each chunk reads the whole weight twice and rewrites its gradient, so
// smaller chunks would be memory-bound. A GPU's products need the larger size.
inline constexpr int64_t kChunkTokens = 256;
inline constexpr int64_t kLibraryChunkTokens = 2048;
int64_t chunk_tokens(const at::Tensor& hidden);

struct OutputLayer {
  Parameter& weight;  // [tokens of the vocabulary, width]
  Parameter* bias = nullptr;

  // With a vocabulary-parallel head, the weight holds the ids from `first_id` on, and these two functions
  // all-reduce a tensor in place, by sum and by maximum, over the tensor-parallel ranks.
  int64_t first_id = 0;
  std::function<void(const at::Tensor&)> sum_parts, max_of_parts;

  // Unless this is 0, the logits are capped as by soft_cap, which takes a second chunk of logits in memory.
  float softcap = 0;

  // If set, a frozen weight is read from here, and its parameter needs no value.
  const PackedWeight* packed = nullptr;
  ForwardOptions forward;

  // If set, this differentiable function applies an adapter to a chunk of tokens, which begins at `first`. It
  // takes their inputs and those inputs' products with the weight, both in fp32, and returns new products.
  std::function<at::Tensor(const at::Tensor& inputs, const at::Tensor& products, int64_t first)> adapt;
};

// Maps the fp32 log-probabilities of a chunk of tokens, which begins at `first`, to their fp32 weights.
using TokenWeights = std::function<at::Tensor(const at::Tensor& log_probs, int64_t first)>;

struct LossOptions {
  float temperature = 1;  // Divides the logits, after any cap.
  TokenWeights weigh;     // If set, a token's part of the gradients is multiplied by its weight.

  // If there are any, a chunk ends only at one of these tokens. They ascend from 0 to the token count, and
  // are at most chunk_tokens apart.
  std::span<const int64_t> breaks;
};

struct HeadLoss {
  at::Tensor sum;              // The unscaled sum of the tokens' cross-entropies, as an fp64 scalar.
  at::Tensor hidden_gradient;  // Backward starts from this. It is undefined without a gradient scale.
  at::Tensor log_probs;        // fp32 [tokens]: those of the targets.
};

// The language-model head fused with its cross-entropy. It works in chunks of tokens, so the full [tokens,
// vocabulary] logits never exist. Since they are not kept, the gradients of `gradient_scale` x sum are
// computed at once: the weight's is accumulated, and that of `hidden` [tokens, width] is returned.
HeadLoss head_loss(const at::Tensor& hidden, const OutputLayer& layer, const at::Tensor& targets,
                   std::optional<float> gradient_scale, const LossOptions& options = {});

}  // namespace shoal::ops
