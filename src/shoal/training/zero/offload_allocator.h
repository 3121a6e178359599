#pragma once

#include <map>

#include "shoal/io/swap/buffer_pool.h"
#include "shoal/io/swap/queue.h"
#include "shoal/training/zero/offload_buffer.h"
#include "shoal/training/zero/policy.h"

namespace shoal::zero {

// What the stores on disk share.
struct Disk {
  explicit Disk(const Policy& policy);

  int parts_in_flight;
  at::Tensor buffer_memory;
  swap::BufferPool buffers;
  std::map<fs::path, swap::SwapFile> files;  // By folder.
  swap::Queue queue;
};

// Makes the stores of one model.
class OffloadAllocator {
 public:
  explicit OffloadAllocator(const Policy& policy);

  // Of zeros. Those on disk can be used after secure_space().
  OffloadBuffer allocate_weights(int64_t size, DType dtype);
  OffloadBuffer allocate_state(Tier tier, int64_t size);
  void secure_space();

  // Since the last call; nothing without a disk.
  std::optional<swap::Traffic> take_disk_traffic();

 private:
  OffloadBuffer allocate(const config::Placement& placement, int64_t size, DType dtype);
  at::Tensor take_pinned(int64_t bytes);

  Policy policy_;
  std::vector<at::Tensor> free_pinned_;  // What is left of each slab.
  int64_t large_buffers_ = 0;
  std::shared_ptr<Disk> disk_;
};

}  // namespace shoal::zero
