#include "shoal/backend/ops/recurrent_states.h"

#include "shoal/backend/accelerator/device.h"

namespace shoal::ops {
namespace {

at::Tensor slot_numbers(std::span<const layout::PagedChunk> chunks, std::span<const int64_t> listed,
                        int32_t layout::PagedChunk::* slot) {
  std::vector<int64_t> numbers;
  numbers.reserve(listed.size());
  for (const int64_t chunk : listed) numbers.push_back(chunks[chunk].*slot);
  return accelerator::upload(numbers);
}

}  // namespace

std::vector<kernels::SequenceState> RecurrentStates::sequences() const {
  auto* first = static_cast<float*>(slots.data_ptr());
  std::vector<kernels::SequenceState> result;
  result.reserve(chunks.size());
  for (const layout::PagedChunk& chunk : chunks) {
    const int64_t begin = result.empty() ? 0 : result.back().end;
    result.push_back(
        {begin, begin + chunk.count,
         chunk.read_state == layout::kZeroState ? nullptr : first + chunk.read_state * slots.stride(0),
         first + chunk.write_state * slots.stride(0)});
  }
  return result;
}

at::Tensor RecurrentStates::read(std::span<const int64_t> listed) const {
  const at::Tensor numbers = slot_numbers(chunks, listed, &layout::PagedChunk::read_state);
  return slots.index_select(0, numbers.clamp_min(0))
      .masked_fill_(numbers.eq(layout::kZeroState).unsqueeze(1), 0);
}

void RecurrentStates::write(std::span<const int64_t> listed, const at::Tensor& states) const {
  slots.index_copy_(0, slot_numbers(chunks, listed, &layout::PagedChunk::write_state), states);
}

std::vector<kernels::SequenceState> sequences_between(std::span<const int64_t> offsets) {
  std::vector<kernels::SequenceState> sequences;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) sequences.push_back({offsets[i], offsets[i + 1]});
  return sequences;
}

}  // namespace shoal::ops
