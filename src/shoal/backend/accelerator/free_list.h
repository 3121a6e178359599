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

}  // namespace shoal::accelerator
