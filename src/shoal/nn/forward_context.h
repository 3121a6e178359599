#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shoal/backend/ops/paged_attention.h"
#include "shoal/backend/ops/rotary.h"
#include "shoal/core/random.h"
#include "shoal/nn/load_balancing_loss.h"

namespace shoal::nn {

// In generation, where the sequences' earlier tokens are, and where these ones go.
struct AttentionMetadata {
  ops::KvCache& cache;
  std::span<const layout::PagedChunk> chunks;
  std::span<const int64_t> lengths;  // Of each sequence, as far as it is known.
  const ops::DeviceChunks* on_device = nullptr;
};

// What every layer may need to know of the sequences in a pass.
struct ForwardContext {
  std::vector<int64_t> offsets;  // Each one's first token, then the token count.
  std::vector<RandomKey> noise;  // Each one's key for dropout; none in evaluation.
  const AttentionMetadata* attention_metadata = nullptr;
  std::optional<ops::Rotation> rotation;
  at::Tensor key_bias;                         // ALiBi: [all query heads, positions].
  std::shared_ptr<LoadBalancingLoss> balance;  // If the model has that loss.
};

}  // namespace shoal::nn
