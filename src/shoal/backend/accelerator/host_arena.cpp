#include "shoal/backend/accelerator/host_arena.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

#include "shoal/core/parallel.h"

namespace shoal::accelerator {
namespace {

constexpr size_t kSmallestTensor = 1 << 16;
// Blocks are padded by this much, because arrays a power of two apart compete for the same cache sets. That
// makes an optimizer step three times slower.
constexpr int64_t kStagger = 17 * kCacheLine;

class HostArena final : public c10::Allocator {
 public:
  // The arena is never destroyed, because tensors may be freed while the process exits.
  static HostArena& instance() {
    static auto* arena = new HostArena;
    return *arena;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= kSmallestTensor && bytes <= capacity_) {
      const std::scoped_lock lock(mutex_);
      const size_t start = free_list_.allocate(round_up(static_cast<int64_t>(bytes), kCacheLine) + kStagger);
      if (free_list_.top() <= capacity_) return {base_ + start, base_ + start, release, c10::kCPU};
      free_list_.free(start);
    }
    void* outside = c10::alloc_cpu(bytes);
    return {outside, outside, release, c10::kCPU};
  }

  // oneDNN keeps raw pointers, so a single deleter must handle blocks both inside and outside the arena.
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // Reserves address space for all of the machine's memory, which costs nothing until it is touched. If that
  // fails, the capacity is 0 and LibTorch's allocator serves every request.
  HostArena() {
    const auto wanted = static_cast<size_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
    void* base =
        ::mmap(nullptr, wanted, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return;
    ::madvise(base, wanted, MADV_HUGEPAGE);
    base_ = static_cast<std::byte*>(base);
    capacity_ = wanted;
  }

  static void release(void* address) {
    HostArena& arena = instance();
    const size_t start = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena.base_);
    if (start >= arena.capacity_) return c10::free_cpu(address);
    const std::scoped_lock lock(arena.mutex_);
    arena.free_list_.free(start);
  }

  std::byte* base_ = nullptr;
  size_t capacity_ = 0;
  std::mutex mutex_;
  FreeList free_list_;
};

}  // namespace

size_t FreeList::allocate(size_t size) {
  size_t start = top_;
  if (const auto fit = holes_by_size_.lower_bound({size, 0}); fit != holes_by_size_.end()) {
    const size_t spare = fit->first - size;
    start = fit->second;
    remove_hole(start);
    if (spare > 0) add_hole(start + size, spare);
  } else {
    top_ += size;
  }
  allocated_[start] = size;
  return start;
}

void FreeList::free(size_t start) {
  size_t end = start + allocated_.extract(start).mapped();
  if (const auto after = holes_.find(end); after != holes_.end()) {
    end += after->second;
    remove_hole(after->first);
  }
  if (auto before = holes_.lower_bound(start); before != holes_.begin()) {
    --before;
    if (before->first + before->second == start) {
      start = before->first;
      remove_hole(start);
    }
  }
  if (end == top_) {
    top_ = start;
  } else {
    add_hole(start, end - start);
  }
}

void FreeList::add_hole(size_t start, size_t size) {
  holes_[start] = size;
  holes_by_size_.emplace(size, start);
}

void FreeList::remove_hole(size_t start) { holes_by_size_.erase({holes_.extract(start).mapped(), start}); }

void use_host_arena() { c10::SetCPUAllocator(&HostArena::instance(), /*priority=*/1); }

void trim_host_heap() {
  ::malloc_trim(0);
  // tcmalloc, which is often preloaded for torch, has a call of its own. jemalloc returns pages unasked.
  if (void* release = ::dlsym(RTLD_DEFAULT, "MallocExtension_ReleaseFreeMemory")) {
    reinterpret_cast<void (*)()>(release)();
  }
}

}  // namespace shoal::accelerator
