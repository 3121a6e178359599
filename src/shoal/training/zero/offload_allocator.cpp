#include "shoal/training/zero/offload_allocator.h"

#include <algorithm>
#include <bit>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/parallel.h"

namespace shoal::zero {
namespace {

constexpr int64_t kMaxBytesInSlab = 16 << 20;
// Offsets buffers of equal size from each other, so that they do not map to the same cache sets.
constexpr int64_t kStagger = 17 * 64;

at::Tensor host_bytes(int64_t bytes, bool pinned) {
  return pinned ? accelerator::pinned_bytes(bytes) : at::empty({bytes}, at::kByte);
}

}  // namespace

// Zeroing makes the pool resident now, so that memory use does not depend on which buffers a run touches.
Disk::Disk(const Policy& policy)
    : parts_in_flight(policy.offload.disk.parts_in_flight),
      buffer_memory(host_bytes(policy.swap_buffer_bytes() + swap::kAlignment, policy.on_gpu).zero_()),
      buffers({static_cast<std::byte*>(buffer_memory.data_ptr()), buffer_memory.nbytes()},
              layout::kChunkElements * sizeof(float)),
      queue(policy.offload.disk.queue_depth, policy.offload.disk.block_bytes) {}

OffloadAllocator::OffloadAllocator(const Policy& policy)
    : policy_(policy), disk_(policy.swap_buffer_bytes() > 0 ? std::make_shared<Disk>(policy) : nullptr) {}

OffloadBuffer OffloadAllocator::allocate_weights(int64_t size, DType dtype) {
  return allocate(policy_.offload.weights, size, dtype);
}

OffloadBuffer OffloadAllocator::allocate_state(Tier tier, int64_t size) {
  return allocate(tier == Tier::Device ? config::Placement() : policy_.offload.optimizer, size, DType::Fp32);
}

OffloadBuffer OffloadAllocator::allocate(const config::Placement& placement, int64_t size, DType dtype) {
  const at::ScalarType type = accelerator::scalar_type(dtype);
  const int64_t bytes = size * bytes_of(dtype);
  if (placement.tier == Tier::Disk) {
    swap::SwapFile& file = disk_->files.try_emplace(placement.folder, placement.folder).first->second;
    return {{disk_, &file, file.reserve(bytes)}, size, type};
  }
  if (!policy_.is_offloaded(placement.tier))
    return OffloadBuffer(at::zeros({size}, accelerator::options(dtype)));
  return OffloadBuffer(placement.pinned && size > 0 ? take_pinned(bytes).view(type).zero_()
                                                    : at::zeros({size}, type));
}

// Each pinned allocation is slow, so small buffers share slabs. Large ones would waste too much of a slab.
at::Tensor OffloadAllocator::take_pinned(int64_t bytes) {
  if (bytes > kMaxBytesInSlab) {
    const int64_t offset = large_buffers_++ % 16 * kStagger;
    return host_bytes(offset + bytes, true).slice(0, offset);
  }
  const int64_t taken = round_up(bytes, 64) + kStagger;
  auto slab =
      std::ranges::find_if(free_pinned_, [&](const at::Tensor& left) { return left.numel() >= taken; });
  if (slab == free_pinned_.end()) {
    slab = free_pinned_.insert(slab, host_bytes(std::bit_ceil<uint64_t>(8 * taken), true));
  }
  return std::exchange(*slab, slab->slice(0, taken)).narrow(0, 0, bytes);
}

void OffloadAllocator::secure_space() {
  if (!disk_) return;
  for (auto& [folder, file] : disk_->files) file.secure_space();
}

std::optional<swap::Traffic> OffloadAllocator::take_disk_traffic() {
  return disk_ ? std::optional(disk_->queue.take_traffic()) : std::nullopt;
}

}  // namespace shoal::zero
