#pragma once

#include <map>

#include "shoal/io/swap/buffer_pool.h"
#include "shoal/io/swap/queue.h"
#include "shoal/training/zero/offload_buffer.h"
#include "shoal/training/zero/policy.h"

namespace shoal::zero {

// The swap files, staging buffers and I/O queue that all of a model's OffloadBuffers on disk share.
struct Disk {
  explicit Disk(const Policy& policy);

  int parts_in_flight;
  at::Tensor buffer_memory;
  swap::BufferPool buffers;
  std::map<fs::path, swap::SwapFile> files;  // One in each nvme_path.
  swap::Queue queue;
};

// Allocates one model's OffloadBuffers, each in the tier that the policy gives it.
class OffloadAllocator {
 public:
  explicit OffloadAllocator(const Policy& policy);

  // The buffers start as zeros. Those on disk are usable after secure_space() has allocated the files'
  // blocks.
  OffloadBuffer allocate_weights(int64_t size, DType dtype);
  OffloadBuffer allocate_state(Tier tier, int64_t size);
  void secure_space();

  // The traffic since the last call, or nothing if no disk is in use.
  std::optional<swap::Traffic> take_disk_traffic();

 private:
  OffloadBuffer allocate(const config::Placement& placement, int64_t size, DType dtype);
  at::Tensor take_pinned(int64_t bytes);

  Policy policy_;
  std::vector<at::Tensor> free_pinned_;  // The unused end of each slab.
  int64_t large_buffers_ = 0;
  std::shared_ptr<Disk> disk_;
};

}  // namespace shoal::zero
