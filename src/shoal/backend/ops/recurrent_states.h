#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <span>
#include <vector>

#include "shoal/backend/kernels/common/sequence_state.h"
#include "shoal/core/layout/paging.h"

namespace shoal::ops {

// The states that one recurrent operation keeps in generation, and the chunks that read and write them.
struct RecurrentStates {
  at::Tensor slots;  // fp32 [slots, values], which may be columns of a wider tensor.
  std::span<const layout::PagedChunk> chunks;  // The batch holds their tokens in this order.

  // For the CPU's kernels, which work on the slots in place.
  std::vector<kernels::SequenceState> sequences() const;

  // For the plain forms: copies of the states, as [chunks listed, values].
  at::Tensor read(std::span<const int64_t> listed) const;
  void write(std::span<const int64_t> listed, const at::Tensor& states) const;
};

// One layer's inputs in the last pass, kept if any of its chunks discarded its state. Running the accepted
// tokens again costs far less than saving a state after each drafted token, and gives the same bits.
class DeferredTokens {
 public:
  struct Replay {
    std::vector<layout::PagedChunk> chunks;  // Each advances its slot in place.
    std::vector<at::Tensor> inputs;
  };

  // Returns what must run before these chunks, and keeps their `inputs`, which have a row for each token.
  Replay exchange(std::span<const layout::PagedChunk> chunks, const std::vector<at::Tensor>& inputs);

 private:
  std::vector<at::Tensor> inputs_;
  std::map<int32_t, int64_t> first_rows_;  // By the slot that the chunk read.
};

// The sequences of a training batch, which keep no state. `offsets` ends with the token count.
std::vector<kernels::SequenceState> sequences_between(std::span<const int64_t> offsets);

}  // namespace shoal::ops
