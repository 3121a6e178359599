#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shoal/core/random.h"
#include "shoal/nn/adapter_map.h"
#include "shoal/nn/cache.h"
#include "shoal/nn/load_balancing_loss.h"
#include "shoal/nn/positions.h"

namespace shoal::nn {

enum class Mode {
  Train,     // Differentiable, with the parameters that ZeRO binds. Evaluation uses this mode too.
  Generate,  // Not differentiable, with the packed weights, fp32 activations and a KV cache.
};

// In generation, where the cache holds each sequence's earlier tokens, and where the new ones go.
struct AttentionMetadata {
  Cache& cache;
  std::span<const layout::PagedChunk> chunks;
  std::span<const int64_t> lengths;  // Each sequence's length, including prompt tokens not yet computed.
  const ops::DeviceChunks* on_device = nullptr;

  // The keys and values of rows without an adapter are rounded to this dtype. Adapters make the cache fp32,
  // and those rows must still get the results of the base model with its own 16-bit cache.
  DType base_dtype = DType::Fp32;
};

// What the layers need to know about the batch of one forward pass.
struct ForwardContext {
  std::vector<int64_t> offsets;  // The index of each sequence's first token, then the token count.
  std::vector<RandomKey> noise;  // Each sequence's random key for dropout. Empty in evaluation.
  const AttentionMetadata* attention_metadata = nullptr;
  Mode mode = Mode::Train;
  AdapterMap adapters;
  Positions positions;
  std::shared_ptr<LoadBalancingLoss> balance;  // Null unless the model has that loss.
};

}  // namespace shoal::nn
