#pragma once

#include <ATen/core/Tensor.h>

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

// The sequences of a training batch, which keep no state. `offsets` ends with the token count.
std::vector<kernels::SequenceState> sequences_between(std::span<const int64_t> offsets);

}  // namespace shoal::ops
