#include "shoal/backend/ops/recurrent_states.h"

#include "shoal/backend/accelerator/device.h"

namespace shoal::ops {

std::vector<kernels::SequenceState> RecurrentStates::sequences() const {
  const auto state_in = [&](int32_t slot) {
    return slot < 0 ? nullptr : static_cast<float*>(slots.data_ptr()) + slot * slots.stride(0);
  };
  std::vector<kernels::SequenceState> result;
  result.reserve(chunks.size());
  for (const layout::PagedChunk& chunk : chunks) {
    const int64_t begin = result.empty() ? 0 : result.back().end;
    result.push_back({begin, begin + chunk.count, state_in(chunk.read_state), state_in(chunk.write_state)});
  }
  return result;
}

at::Tensor RecurrentStates::read(std::span<const int64_t> listed) const {
  std::vector<int64_t> sources;
  sources.reserve(listed.size());
  for (const int64_t chunk : listed) sources.push_back(chunks[chunk].read_state);
  const at::Tensor numbers = accelerator::upload(sources);
  return slots.index_select(0, numbers.clamp_min(0))
      .masked_fill_(numbers.eq(layout::kZeroState).unsqueeze(1), 0);
}

void RecurrentStates::write(std::span<const int64_t> listed, const at::Tensor& states) const {
  std::vector<int64_t> kept, destinations;
  for (int64_t row = 0; row < std::ssize(listed); ++row) {
    if (chunks[listed[row]].write_state == layout::kDiscardedState) continue;
    kept.push_back(row);
    destinations.push_back(chunks[listed[row]].write_state);
  }
  if (kept.empty()) return;
  slots.index_copy_(
      0, accelerator::upload(destinations),
      kept.size() == listed.size() ? states : states.index_select(0, accelerator::upload(kept)));
}

DeferredTokens::Replay DeferredTokens::exchange(std::span<const layout::PagedChunk> chunks,
                                                const std::vector<at::Tensor>& inputs) {
  Replay replay;
  std::vector<int64_t> accepted;
  std::map<int32_t, int64_t> first_rows;
  int64_t first_row = 0;
  for (const layout::PagedChunk& chunk : chunks) {
    const int32_t slot = chunk.read_state;
    if (chunk.replayed > 0) {
      replay.chunks.push_back({.count = chunk.replayed, .read_state = slot, .write_state = slot});
      for (int64_t i = 0; i < chunk.replayed; ++i) accepted.push_back(first_rows_.at(slot) + i);
    }
    if (chunk.write_state == layout::kDiscardedState) first_rows[slot] = first_row;
    first_row += chunk.count;
  }
  if (!accepted.empty()) {
    const at::Tensor rows = accelerator::upload(accepted);
    for (const at::Tensor& input : inputs_) replay.inputs.push_back(input.index_select(0, rows));
  }
  inputs_ = first_rows.empty() ? std::vector<at::Tensor>() : inputs;
  first_rows_ = std::move(first_rows);
  return replay;
}

std::vector<kernels::SequenceState> sequences_between(std::span<const int64_t> offsets) {
  std::vector<kernels::SequenceState> sequences;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) sequences.push_back({offsets[i], offsets[i + 1]});
  return sequences;
}

}  // namespace shoal::ops
