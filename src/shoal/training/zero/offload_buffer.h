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

// A flat array that rests on the device, in host memory or on disk. It remembers what is still using it in
// the background, so whoever comes next waits for just that. Values are reached through sweep().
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

  // Where its values can be worked on without crossing a bus.
  at::Device device() const { return memory_.defined() ? memory_.device() : at::Device(at::kCPU); }

  // Differs after any change.
  uint64_t version() const { return version_; }

  // For whoever writes its memory other than in a sweep: waits, and counts as a change.
  void begin_write();

  // All of its memory, to change in place. Not for a store on disk.
  const at::Tensor& memory();

  // A handle for another thread. Any use of this one then waits until `done` is ready.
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
  std::shared_ptr<c10::Event> copied_;  // The last transfer that a GPU was asked to make to or from it.
};

struct Access {
  enum class Mode { Read, Write, ReadWrite };  // Write replaces every value of the range.
  OffloadBuffer* buffer;
  Mode mode;
};

// Work on the same range of several stores. It is called chunk by chunk, with a tensor on `device` for each.
struct ChunkedOp {
  std::vector<Access> accesses;
  layout::Range range;
  at::Device device = at::kCPU;
  std::function<void(layout::Range chunk, std::span<const at::Tensor> values)> work;
};

// Does the visits in order, and is the one place where values move between tiers. While a chunk is worked on,
// the next are read from disk and the last is written. A store that one visit writes is in no other.
void for_each_chunk(std::span<const ChunkedOp> ops);
inline void for_each_chunk(const ChunkedOp& op) { for_each_chunk({&op, 1}); }

// Visits that copy between a store and a flat tensor, starting at the store's element `first`.
ChunkedOp copy_out(OffloadBuffer& buffer, const at::Tensor& into, int64_t first = 0);
ChunkedOp copy_in(OffloadBuffer& buffer, const at::Tensor& values, int64_t first = 0);

// One that copies a whole store to another, converting where the values arrive.
ChunkedOp copy_over(OffloadBuffer& to, OffloadBuffer& from);

}  // namespace shoal::zero
