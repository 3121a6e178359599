#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

namespace shoal::accelerator {

// A best-fit allocator of offsets in a range that grows upwards. Adjacent free blocks merge, and the range
// grows only when no free block is large enough. It owns no memory and is not thread-safe.
class FreeList {
 public:
  // Returns the block's offset.
  size_t allocate(size_t size);
  void free(size_t start);

  // Returns the end of the highest block in use.
  size_t top() const { return top_; }

 private:
  void add_hole(size_t start, size_t size);
  void remove_hole(size_t start);

  size_t top_ = 0;
  std::map<size_t, size_t> allocated_, holes_;         // Each maps an offset to a size.
  std::set<std::pair<size_t, size_t>> holes_by_size_;  // Pairs of size and offset.
};

// Makes all but small CPU tensors come from one arena on huge pages, which keeps freed pages for reuse. A
// page fault costs more than filling the page, and malloc either returns large blocks to the system or, if
// told not to, fragments and grows with every step.
void use_host_arena();

// Makes malloc return its free pages to the system. The memory in which a model was first loaded cannot be
// reused by the arena or a GPU, and would otherwise stay resident.
void trim_host_heap();

}  // namespace shoal::accelerator
