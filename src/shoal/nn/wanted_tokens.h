#pragma once

#include "shoal/backend/ops/device_chunks.h"
#include "shoal/nn/forward_context.h"

namespace shoal::nn {

// A generation batch without its unwanted tokens, for layers that read the cache but add nothing to it. Each
// run of consecutive wanted tokens becomes a sequence of its own, with the block tables of the original.
class WantedTokens {
 public:
  explicit WantedTokens(const Batch& whole);
  WantedTokens(const WantedTokens&) = delete;
  WantedTokens& operator=(const WantedTokens&) = delete;

  const Batch& batch() const { return batch_; }

 private:
  std::vector<layout::PagedChunk> chunks_, sliding_chunks_;
  std::vector<int64_t> lengths_;
  std::optional<ops::DeviceChunks> on_device_, sliding_on_device_;
  AttentionMetadata metadata_;  // It points to the members above.
  Batch batch_;
};

}  // namespace shoal::nn
