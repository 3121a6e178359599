#include "shoal/training/zero/offload_buffer.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <deque>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/training/zero/offload_allocator.h"

namespace shoal::zero {
namespace {

using Mode = Access::Mode;

c10::Stream current_stream(at::Device gpu) { return c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu); }

}  // namespace

OffloadBuffer::OffloadBuffer(const at::Tensor& memory)
    : memory_(memory), size_(memory.numel()), type_(memory.scalar_type()) {}

OffloadBuffer::OffloadBuffer(OnDisk place, int64_t size, at::ScalarType type)
    : place_(std::move(place)), size_(size), type_(type) {}

void OffloadBuffer::begin_write() {
  wait_for_worker();
  ++version_;
}

const at::Tensor& OffloadBuffer::memory() {
  ensure(!on_disk(), "these values are on disk");
  begin_write();
  wait_for_copies(device());
  return memory_;
}

OffloadBuffer OffloadBuffer::share_with_worker(std::shared_future<void> done) {
  OffloadBuffer handle = *this;
  worker_done_ = std::move(done);
  return handle;
}

void OffloadBuffer::wait_for_worker() {
  if (worker_done_.valid()) std::exchange(worker_done_, {}).get();
}

void OffloadBuffer::wait_for_copies(at::Device user) {
  if (!copied_) return;
  user.is_cpu() ? std::exchange(copied_, nullptr)->synchronize() : copied_->block(current_stream(user));
}

void OffloadBuffer::note_copy(at::Device gpu) {
  copied_ = std::make_shared<c10::Event>(gpu.type());
  copied_->record(current_stream(gpu));
}

namespace detail {

// One chunk of one buffer, while for_each_chunk has it in flight. The constructor starts the read from disk,
// open() brings the values to the computing device, and close() writes them back.
class StagedChunk {
 public:
  StagedChunk(const Access& access, layout::Range chunk, std::byte* swap_buffer)
      : source_(*access.buffer), mode_(access.mode), chunk_(chunk), swap_buffer_(swap_buffer) {
    if (!source_.on_disk()) return;
    // Direct I/O moves whole blocks, so writing part of a block must first read the rest of it.
    const bool whole_blocks = in_bytes(chunk.begin) == blocks().begin &&
                              (in_bytes(chunk.end) == blocks().end || chunk.end == source_.size_);
    if (mode_ != Mode::Write || !whole_blocks) start(swap::Queue::Direction::Read);
  }

  StagedChunk(const StagedChunk&) = delete;
  StagedChunk& operator=(const StagedChunk&) = delete;

  // The swap buffer will be reused, so its transfer must end even if an exception is unwinding.
  ~StagedChunk() {
    if (transfer_.valid()) transfer_.wait();
  }

  at::Tensor open(at::Device device) {
    finish_transfer();
    source_.wait_for_worker();
    source_.wait_for_copies(device);
    if (mode_ != Mode::Read) ++source_.version_;
    stored_ = source_.on_disk() ? at::from_blob(swap_buffer_ + in_bytes(chunk_.begin) - blocks().begin,
                                                {chunk_.size()}, source_.type_)
                                : source_.memory_.narrow(0, chunk_.begin, chunk_.size());
    if (stored_.device() == device) return stored_;
    staged_ = at::empty(stored_.sizes(), stored_.options().device(device).pinned_memory(device.is_cpu()));
    if (mode_ != Mode::Write) staged_.copy_(stored_, /*non_blocking=*/may_queue());
    return staged_;
  }

  void close() {
    if (staged_.defined()) {
      // The pinned allocator does not reuse a host block until the GPU has read it.
      if (mode_ != Mode::Read) stored_.copy_(staged_, /*non_blocking=*/may_queue() || staged_.is_cpu());
      if (may_queue()) source_.note_copy(staged_.device());
      staged_.reset();
    }
    if (source_.on_disk() && mode_ != Mode::Read) start(swap::Queue::Direction::Write);
  }

  void finish_transfer() {
    if (transfer_.valid()) transfer_.get();
  }

  static Disk* disk_of(const Access& access) { return access.buffer->place_.disk.get(); }

 private:
  // Whether a copy may be asynchronous. It may not if the CPU or the disk needs the values next.
  bool may_queue() const { return !staged_.is_cpu() && !source_.on_disk(); }

  int64_t in_bytes(int64_t elements) const {
    return elements * static_cast<int64_t>(at::elementSize(source_.type_));
  }

  layout::Range blocks() const {
    return {in_bytes(chunk_.begin) / swap::kAlignment * swap::kAlignment,
            round_up(in_bytes(chunk_.end), swap::kAlignment)};
  }

  void start(swap::Queue::Direction direction) {
    const OffloadBuffer::OnDisk& place = source_.place_;
    transfer_ = place.disk->queue.start(direction, *place.file, place.offset + blocks().begin,
                                        {swap_buffer_, static_cast<size_t>(blocks().size())});
  }

  OffloadBuffer& source_;
  Mode mode_;
  layout::Range chunk_;
  std::byte* swap_buffer_;
  std::future<void> transfer_;
  at::Tensor stored_, staged_;
};

}  // namespace detail

namespace {

using detail::StagedChunk;

struct Task {
  const ChunkedOp* op;
  layout::Range chunk;
};

// A GPU finishes a normal chunk faster than the host can launch the next, so it gets larger chunks.
int64_t chunk_elements(const ChunkedOp& op) {
  const bool stays_on_a_gpu =
      !op.device.is_cpu() && std::ranges::all_of(op.accesses, [&](const Access& access) {
        return !access.buffer->on_disk() && access.buffer->device() == op.device;
      });
  return layout::kChunkElements * (stays_on_a_gpu && accelerator::gpu_kernels() != nullptr ? 8 : 1);
}

// Chunks end at multiples of the chunk size, so that no two tasks share a disk block.
std::vector<Task> tasks_of(std::span<const ChunkedOp> ops) {
  std::vector<Task> tasks;
  for (const ChunkedOp& op : ops) {
    const int64_t most = chunk_elements(op);
    for (int64_t at = op.range.begin; at < op.range.end; at = tasks.back().chunk.end) {
      tasks.push_back({&op, {at, std::min(op.range.end, round_up(at + 1, most))}});
    }
  }
  return tasks;
}

// Runs tasks through a ring of slots. Each slot holds one task's staged chunks, and has its own swap buffers.
class Pipeline {
 public:
  explicit Pipeline(std::span<const ChunkedOp> ops) : tasks_(tasks_of(ops)) {
    Disk* disk = nullptr;
    for (const ChunkedOp& op : ops) {
      size_t on_disk = 0;
      for (const Access& access : op.accesses) {
        if (!access.buffer->on_disk()) continue;
        disk = StagedChunk::disk_of(access);
        ++on_disk;
      }
      buffers_per_task_ = std::max(buffers_per_task_, on_disk);
    }
    slots_.resize(1);
    if (disk == nullptr) return;
    // There are fewer slots than configured if a custom optimizer has more states than the pool allows for.
    slots_.resize(std::clamp<size_t>(disk->buffers.capacity() / buffers_per_task_, 1, disk->parts_in_flight));
    // Wait before taking swap buffers, or a worker that needs them could never finish.
    for (const ChunkedOp& op : ops) {
      for (const Access& access : op.accesses) access.buffer->wait_for_worker();
    }
    buffers_.emplace(disk->buffers, std::min(slots_.size(), tasks_.size()) * buffers_per_task_);
  }

  void run() {
    // One slot is being computed and one is being written, which leaves the rest for reading ahead.
    const size_t ahead = std::max<size_t>(slots_.size(), 2) - 2;
    for (size_t task = 0, started = 0; task < tasks_.size(); ++task) {
      for (; started < tasks_.size() && started <= task + ahead; ++started) start(started);
      work_on(task);
    }
    for (std::deque<StagedChunk>& in_flight : slots_) finish(in_flight);
  }

 private:
  void start(size_t task) {
    const size_t slot = task % slots_.size();
    finish(slots_[slot]);
    size_t swap_buffer = slot * buffers_per_task_;
    for (const Access& access : tasks_[task].op->accesses) {
      slots_[slot].emplace_back(access, tasks_[task].chunk,
                                access.buffer->on_disk() ? (*buffers_)[swap_buffer++] : nullptr);
    }
  }

  void work_on(size_t task) {
    const auto& [op, chunk] = tasks_[task];
    std::deque<StagedChunk>& in_flight = slots_[task % slots_.size()];
    std::vector<at::Tensor> values;
    values.reserve(in_flight.size());
    for (StagedChunk& staged : in_flight) values.push_back(staged.open(op->device));
    op->work(chunk, values);
    for (StagedChunk& staged : in_flight) staged.close();
  }

  static void finish(std::deque<StagedChunk>& in_flight) {
    for (StagedChunk& staged : in_flight) staged.finish_transfer();
    in_flight.clear();
  }

  std::vector<Task> tasks_;
  size_t buffers_per_task_ = 0;
  std::optional<swap::BufferPool::Loan> buffers_;
  // This is destroyed first, so that every transfer ends before the swap buffers return to the pool.
  std::deque<std::deque<StagedChunk>> slots_;
};

}  // namespace

void for_each_chunk(std::span<const ChunkedOp> ops) { Pipeline(ops).run(); }

ChunkedOp copy_out(OffloadBuffer& buffer, const at::Tensor& into, int64_t first) {
  return {{{&buffer, Mode::Read}},
          {first, first + into.numel()},
          into.device(),
          [into, first](layout::Range chunk, std::span<const at::Tensor> values) {
            into.narrow(0, chunk.begin - first, chunk.size()).copy_(values[0]);
          }};
}

ChunkedOp copy_in(OffloadBuffer& buffer, const at::Tensor& values, int64_t first) {
  return {{{&buffer, Mode::Write}},
          {first, first + values.numel()},
          values.device(),
          [values, first](layout::Range chunk, std::span<const at::Tensor> places) {
            places[0].copy_(values.narrow(0, chunk.begin - first, chunk.size()));
          }};
}

ChunkedOp copy_over(OffloadBuffer& to, OffloadBuffer& from) {
  return {{{&to, Mode::Write}, {&from, Mode::Read}},
          {0, to.size()},
          to.device(),
          [](layout::Range /*chunk*/, std::span<const at::Tensor> values) { values[0].copy_(values[1]); }};
}

}  // namespace shoal::zero
