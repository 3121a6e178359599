#include "shoal/training/zero/offload_buffer.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <deque>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/training/zero/tiers.h"

namespace shoal::zero {
namespace {

using Mode = Access::Mode;

c10::Stream current_stream(at::Device gpu) { return c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu); }

}  // namespace

OffloadBuffer::OffloadBuffer(const at::Tensor& memory)
    : memory_(memory), size_(memory.numel()), type_(memory.scalar_type()) {}

OffloadBuffer::OffloadBuffer(OnDisk place, int64_t size, at::ScalarType type)
    : place_(std::move(place)), size_(size), type_(type) {}

void OffloadBuffer::begin_change() {
  wait_for_borrower();
  ++version_;
}

const at::Tensor& OffloadBuffer::memory() {
  ensure(!on_disk(), "these values are on disk");
  begin_change();
  wait_for_copies(home());
  return memory_;
}

OffloadBuffer OffloadBuffer::lend(std::shared_future<void> done) {
  OffloadBuffer handle = *this;
  borrowed_ = std::move(done);
  return handle;
}

void OffloadBuffer::wait_for_borrower() {
  if (borrowed_.valid()) std::exchange(borrowed_, {}).get();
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

// One chunk of one store on its way through a sweep. Making it starts the read, if the store is on disk.
class Lease {
 public:
  Lease(const Access& access, layout::Range chunk, std::byte* buffer)
      : store_(*access.store), mode_(access.mode), chunk_(chunk), buffer_(buffer) {
    if (!store_.on_disk()) return;
    // The disk takes whole blocks, so a write that covers a part of one must keep the rest.
    const bool whole_blocks = in_bytes(chunk.begin) == blocks().begin &&
                              (in_bytes(chunk.end) == blocks().end || chunk.end == store_.size_);
    if (mode_ != Mode::Write || !whole_blocks) start(swap::Queue::Direction::Read);
  }

  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // The buffer is about to be used for something else.
  ~Lease() {
    if (transfer_.valid()) transfer_.wait();
  }

  at::Tensor open(at::Device device) {
    finish_transfer();
    store_.wait_for_borrower();
    store_.wait_for_copies(device);
    if (mode_ != Mode::Read) ++store_.version_;
    resting_ = store_.on_disk() ? at::from_blob(buffer_ + in_bytes(chunk_.begin) - blocks().begin,
                                                {chunk_.size()}, store_.type_)
                                : store_.memory_.narrow(0, chunk_.begin, chunk_.size());
    if (resting_.device() == device) return resting_;
    staged_ = at::empty(resting_.sizes(), resting_.options().device(device).pinned_memory(device.is_cpu()));
    if (mode_ != Mode::Write) staged_.copy_(resting_, /*non_blocking=*/may_queue());
    return staged_;
  }

  void close() {
    if (staged_.defined()) {
      // The pinned allocator keeps a host block from reuse until the GPU has read it.
      if (mode_ != Mode::Read) resting_.copy_(staged_, /*non_blocking=*/may_queue() || staged_.is_cpu());
      if (may_queue()) store_.note_copy(staged_.device());
      staged_.reset();
    }
    if (store_.on_disk() && mode_ != Mode::Read) start(swap::Queue::Direction::Write);
  }

  void finish_transfer() {
    if (transfer_.valid()) transfer_.get();
  }

  static Disk* disk_of(const Access& access) { return access.store->place_.disk.get(); }

 private:
  // Whether the host can go on while the GPU copies: not if it needs the values, or the disk does.
  bool may_queue() const { return !staged_.is_cpu() && !store_.on_disk(); }

  int64_t in_bytes(int64_t elements) const {
    return elements * static_cast<int64_t>(at::elementSize(store_.type_));
  }

  layout::Range blocks() const {
    return {in_bytes(chunk_.begin) / swap::kAlignment * swap::kAlignment,
            round_up(in_bytes(chunk_.end), swap::kAlignment)};
  }

  void start(swap::Queue::Direction direction) {
    const OffloadBuffer::OnDisk& place = store_.place_;
    transfer_ = place.disk->queue.start(direction, *place.file, place.offset + blocks().begin,
                                        {buffer_, static_cast<size_t>(blocks().size())});
  }

  OffloadBuffer& store_;
  Mode mode_;
  layout::Range chunk_;
  std::byte* buffer_;
  std::future<void> transfer_;
  at::Tensor resting_, staged_;
};

}  // namespace detail

namespace {

using detail::Lease;

struct Part {
  const Visit* visit;
  layout::Range chunk;
};

// A GPU's kernels finish the usual chunk sooner than the host can launch the next.
int64_t chunk_elements(const Visit& visit) {
  const bool stays_on_a_gpu =
      !visit.device.is_cpu() && std::ranges::all_of(visit.accesses, [&](const Access& access) {
        return !access.store->on_disk() && access.store->home() == visit.device;
      });
  return layout::kChunkElements * (stays_on_a_gpu && accelerator::gpu_kernels() != nullptr ? 8 : 1);
}

// Cut at multiples of the chunk size, so that no two parts share a block of the disk.
std::vector<Part> parts_of(std::span<const Visit> visits) {
  std::vector<Part> parts;
  for (const Visit& visit : visits) {
    const int64_t most = chunk_elements(visit);
    for (int64_t at = visit.range.begin; at < visit.range.end; at = parts.back().chunk.end) {
      parts.push_back({&visit, {at, std::min(visit.range.end, round_up(at + 1, most))}});
    }
  }
  return parts;
}

// The leases of the parts in flight, and the buffers of those that are on disk.
class Pipeline {
 public:
  explicit Pipeline(std::span<const Visit> visits) : parts_(parts_of(visits)) {
    Disk* disk = nullptr;
    for (const Visit& visit : visits) {
      size_t on_disk = 0;
      for (const Access& access : visit.accesses) {
        if (!access.store->on_disk()) continue;
        disk = Lease::disk_of(access);
        ++on_disk;
      }
      buffers_per_part_ = std::max(buffers_per_part_, on_disk);
    }
    slots_.resize(1);
    if (disk == nullptr) return;
    // Fewer than asked for if a rule of the user's has more states than the pool was made for.
    slots_.resize(std::clamp<size_t>(disk->buffers.capacity() / buffers_per_part_, 1, disk->parts_in_flight));
    // First, because a borrower may need the buffers that this sweep is about to take.
    for (const Visit& visit : visits) {
      for (const Access& access : visit.accesses) access.store->wait_for_borrower();
    }
    buffers_.emplace(disk->buffers, std::min(slots_.size(), parts_.size()) * buffers_per_part_);
  }

  void run() {
    // One slot is in use and one is being written, which leaves the rest for reading ahead.
    const size_t ahead = std::max<size_t>(slots_.size(), 2) - 2;
    for (size_t part = 0, started = 0; part < parts_.size(); ++part) {
      for (; started < parts_.size() && started <= part + ahead; ++started) start(started);
      work_on(part);
    }
    for (std::deque<Lease>& leases : slots_) finish(leases);
  }

 private:
  void start(size_t part) {
    const size_t slot = part % slots_.size();
    finish(slots_[slot]);
    size_t buffer = slot * buffers_per_part_;
    for (const Access& access : parts_[part].visit->accesses) {
      slots_[slot].emplace_back(access, parts_[part].chunk,
                                access.store->on_disk() ? (*buffers_)[buffer++] : nullptr);
    }
  }

  void work_on(size_t part) {
    const auto& [visit, chunk] = parts_[part];
    std::deque<Lease>& leases = slots_[part % slots_.size()];
    std::vector<at::Tensor> values;
    values.reserve(leases.size());
    for (Lease& lease : leases) values.push_back(lease.open(visit->device));
    visit->work(chunk, values);
    for (Lease& lease : leases) lease.close();
  }

  static void finish(std::deque<Lease>& leases) {
    for (Lease& lease : leases) lease.finish_transfer();
    leases.clear();
  }

  std::vector<Part> parts_;
  size_t buffers_per_part_ = 0;
  std::optional<swap::BufferPool::Loan> buffers_;
  std::deque<std::deque<Lease>> slots_;  // Last, so that every transfer ends before the buffers go back.
};

}  // namespace

void for_each_chunk(std::span<const Visit> visits) { Pipeline(visits).run(); }

Visit copy_out(OffloadBuffer& store, const at::Tensor& into, int64_t first) {
  return {{{&store, Mode::Read}},
          {first, first + into.numel()},
          into.device(),
          [into, first](layout::Range chunk, std::span<const at::Tensor> values) {
            into.narrow(0, chunk.begin - first, chunk.size()).copy_(values[0]);
          }};
}

Visit copy_in(OffloadBuffer& store, const at::Tensor& values, int64_t first) {
  return {{{&store, Mode::Write}},
          {first, first + values.numel()},
          values.device(),
          [values, first](layout::Range chunk, std::span<const at::Tensor> places) {
            places[0].copy_(values.narrow(0, chunk.begin - first, chunk.size()));
          }};
}

Visit copy_over(OffloadBuffer& to, OffloadBuffer& from) {
  return {{{&to, Mode::Write}, {&from, Mode::Read}},
          {0, to.size()},
          to.home(),
          [](layout::Range /*chunk*/, std::span<const at::Tensor> values) { values[0].copy_(values[1]); }};
}

}  // namespace shoal::zero
