#include "shoal/zero/tiers.h"

#include <algorithm>
#include <bit>

#include "shoal/accelerator/device.h"
#include "shoal/base/parallel.h"

namespace shoal::zero {
namespace {

constexpr int64_t kLargestSlab = int64_t{1} << 30;
// Keeps arrays of one size off each other's cache sets.
constexpr int64_t kStagger = 17 * 64;

at::Tensor host_bytes(int64_t bytes, bool pinned) {
  return at::empty({bytes}, at::dtype(at::kByte).pinned_memory(pinned));
}

}  // namespace

// The pool is made resident at once, so that a run's memory does not depend on which buffers it happens to
// use.
Disk::Disk(const Policy& policy)
    : parts_in_flight(policy.offload.disk.parts_in_flight),
      buffer_memory(host_bytes(policy.swap_buffer_bytes() + swap::kAlignment, policy.on_gpu).zero_()),
      buffers({static_cast<std::byte*>(buffer_memory.data_ptr()), buffer_memory.nbytes()},
              layout::kChunkElements * sizeof(float)),
      queue(policy.offload.disk.queue_depth, policy.offload.disk.block_bytes) {}

Tiers::Tiers(const Policy& policy)
    : policy_(policy), disk_(policy.swap_buffer_bytes() > 0 ? std::make_shared<Disk>(policy) : nullptr) {}

Store Tiers::for_weights(int64_t size) { return allocate(policy_.offload.weights, size, policy_.dtype); }

Store Tiers::for_state(Tier tier, int64_t size) {
  return allocate(tier == Tier::Device ? config::Placement() : policy_.offload.optimizer, size, DType::Fp32);
}

Store Tiers::allocate(const config::Placement& placement, int64_t size, DType dtype) {
  const at::ScalarType type = accelerator::scalar_type(dtype);
  const int64_t bytes = size * bytes_of(dtype);
  if (placement.tier == Tier::Disk) {
    swap::SwapFile& file = disk_->files.try_emplace(placement.folder, placement.folder).first->second;
    return {{disk_, &file, file.reserve(bytes)}, size, type};
  }
  if (!policy_.is_apart(placement.tier)) return Store(at::zeros({size}, accelerator::options(dtype)));
  return Store(placement.pinned && size > 0 ? take_pinned(bytes).view(type).zero_()
                                            : at::zeros({size}, type));
}

// LibTorch rounds pinned blocks up to a power of two, so stores share slabs of such a size.
at::Tensor Tiers::take_pinned(int64_t bytes) {
  const int64_t taken = round_up(bytes, 64) + kStagger;
  auto room =
      std::ranges::find_if(pinned_room_, [&](const at::Tensor& left) { return left.numel() >= taken; });
  if (room == pinned_room_.end()) {
    const auto wanted = static_cast<uint64_t>(std::max(taken, std::min(kLargestSlab, 8 * taken)));
    room = pinned_room_.insert(room, host_bytes(static_cast<int64_t>(std::bit_ceil(wanted)), true));
  }
  return std::exchange(*room, room->slice(0, taken)).narrow(0, 0, bytes);
}

void Tiers::secure_space() {
  if (!disk_) return;
  for (auto& [folder, file] : disk_->files) file.secure_space();
}

std::optional<swap::Traffic> Tiers::take_disk_traffic() {
  return disk_ ? std::optional(disk_->queue.take_traffic()) : std::nullopt;
}

}  // namespace shoal::zero
