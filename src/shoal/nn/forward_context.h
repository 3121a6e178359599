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

// The input of one forward pass: sequences concatenated without padding.
struct Batch {
  at::Tensor ids;                       // [tokens]
  std::vector<int64_t> offsets;         // Where each sequence starts, followed by the token count.
  std::vector<RandomKey> dropout_keys;  // One for each sequence. Empty turns dropout off.
  at::Tensor wanted;                    // The indices of the tokens whose final hidden states are needed.
  const AttentionMetadata* attention_metadata = nullptr;  // Only in generation.
  AdapterMap adapters;

  // Generation uses the packed weights, fp32 activations and a KV cache, and is not differentiable. Training
  // and evaluation use the parameters that ZeRO binds.
  bool is_generation() const { return attention_metadata != nullptr; }
};

// A batch, with the state that the layers share during its forward pass.
struct ForwardContext : Batch {
  Positions positions;
  std::shared_ptr<LoadBalancingLoss> balance;  // Null unless the model has that loss.
};

}  // namespace shoal::nn
