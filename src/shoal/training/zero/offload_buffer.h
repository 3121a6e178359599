#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <functional>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "shoal/core/layout/range.h"
#include "shoal/io/swap/swap_file.h"

namespace shoal::zero {

struct Disk;
namespace detail {
class StagedChunk;
}

// A flat array that is stored on the device, in host memory or on disk, and accessed through for_each_chunk.
// It tracks the worker job or GPU copy that is still using it, so that the next user waits only for that.
class OffloadBuffer {
 public:
  struct OnDisk {
    std::shared_ptr<Disk> disk;
    const swap::SwapFile* file;
    int64_t offset;
  };

  OffloadBuffer() = default;
  explicit OffloadBuffer(const at::Tensor& memory);
  OffloadBuffer(OnDisk place, int64_t size, at::ScalarType type);

  int64_t size() const { return size_; }
  at::ScalarType type() const { return type_; }
  bool on_disk() const { return place_.disk != nullptr; }

  // The device that can compute on the values without a transfer. For a buffer on disk, that is the CPU.
  at::Device device() const { return memory_.defined() ? memory_.device() : at::Device(at::kCPU); }

  // Increases with every write, like a tensor's version counter.
  uint64_t version() const { return version_; }

  // Call this before writing to the memory directly. It waits for the worker and increases the version.
  void begin_write();

  // The underlying tensor, ready to be modified in place. The buffer must not be on disk.
  const at::Tensor& memory();

  // Returns an alias for a worker thread. Any use of this object then waits until `done` is ready.
  OffloadBuffer share_with_worker(std::shared_future<void> done);
  void wait_for_worker();

 private:
  friend class detail::StagedChunk;

  void wait_for_copies(at::Device user);
  void note_copy(at::Device gpu);

  at::Tensor memory_;
  OnDisk place_{};
  int64_t size_ = 0;
  at::ScalarType type_ = at::kFloat;
  uint64_t version_ = 0;
  std::shared_future<void> worker_done_;
  std::shared_ptr<c10::Event> copied_;  // Recorded after the last asynchronous copy to or from a GPU.
};

struct Access {
  enum class Mode { Read, Write, ReadWrite };  // Write must set every value in the range.
  OffloadBuffer* buffer;
  Mode mode;
};

// An elementwise operation on the same range of several buffers. `work` is called once for each chunk, with
// one tensor on `device` for each access.
struct ChunkedOp {
  std::vector<Access> accesses;
  layout::Range range;
  at::Device device = at::kCPU;
  std::function<void(layout::Range chunk, std::span<const at::Tensor> values)> work;
};

// Runs the operations in order. This is the only place where values move between tiers. While one chunk is
// computed, the next ones are read from disk and the previous one is written. A buffer that one operation
// writes must not appear in another.
void for_each_chunk(std::span<const ChunkedOp> ops);
inline void for_each_chunk(const ChunkedOp& op) { for_each_chunk({&op, 1}); }

// Operations that copy between a buffer and a flat tensor, starting at the buffer's element `first`.
ChunkedOp copy_out(OffloadBuffer& buffer, const at::Tensor& into, int64_t first = 0);
ChunkedOp copy_in(OffloadBuffer& buffer, const at::Tensor& values, int64_t first = 0);

// An operation that copies a whole buffer, and converts the dtype on the destination's device.
ChunkedOp copy_over(OffloadBuffer& to, OffloadBuffer& from);

}  // namespace shoal::zero
