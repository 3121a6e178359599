#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/ops/autograd.h"
#include "shoal/core/random.h"
#include "shoal/nn/adapter_map.h"
#include "shoal/nn/cache.h"
#include "shoal/nn/load_balancing_loss.h"
#include "shoal/nn/positions.h"

namespace shoal::nn {

// The input of one forward pass: sequences concatenated without padding.
struct Batch {
  at::Tensor ids;                       // [tokens]
  std::vector<int64_t> offsets;         // Where each sequence starts, followed by the token count.
  std::vector<RandomKey> dropout_keys;  // One for each sequence. Empty turns dropout off.
  at::Tensor wanted;                    // The indices of the tokens whose final hidden states are needed.
  const AttentionMetadata* attention_metadata = nullptr;  // Only in generation.
  AdapterMap adapters;

  // As in ops::AttentionShape. A sequence's positions continue from its prefix. It is only for training
  // without dropout, and where Decoder::shares_prefixes allows it.
  std::vector<int64_t> prefixes;

  // Makes training round as generation on the CPU does, and so give its bits whatever the weights' format.
  // Activations are fp32, keys and values are rounded as the cache would, and a product rounds its
  // input as it did when its weight was last packed. Backward passes straight through those roundings.
  bool rounds_as_generation = false;

  // Generation uses the packed weights, fp32 activations and a KV cache, and is not differentiable. Training
  // and evaluation use the parameters that ZeRO binds.
  bool is_generation() const { return attention_metadata != nullptr; }
};

// A batch, with the state that the layers share during its forward pass.
struct ForwardContext : Batch {
  Positions positions;
  std::shared_ptr<LoadBalancingLoss> balance;  // Null unless the model has that loss.

  // With `rounds_as_generation`, the dtype that generation would cache keys and values in.
  DType cache_dtype = DType::Fp32;

  // In training, the layer after whose mixer only the wanted tokens go on. The mixer may drop the others
  // itself, before its output projection.
  std::optional<int64_t> narrowing_layer;

  // The tensors that cross layers beside the residual stream, each with a row for every token. A module may
  // read what the embedding or an earlier layer put here, and add its own. The decoder makes them inputs and
  // outputs of the layers, so their gradients find the way back under ZeRO and activation checkpointing.
  mutable ops::NamedTensors shared;
};

}  // namespace shoal::nn
