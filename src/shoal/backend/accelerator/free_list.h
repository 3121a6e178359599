#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

namespace shoal::accelerator {

// Deals out stretches of a range that grows at its top. Each comes from the smallest hole that fits, and
// freed neighbours merge, so the top rises only when no hole will do. Plain integers; not thread-safe.
class FreeList {
 public:
  // Returns the stretch's start.
  size_t allocate(size_t size);
  void free(size_t start);

  // The end of the highest stretch in use.
  size_t top() const { return top_; }

 private:
  void add_hole(size_t start, size_t size);
  void remove_hole(size_t start);

  size_t top_ = 0;
  std::map<size_t, size_t> allocated_, holes_;         // From start to size.
  std::set<std::pair<size_t, size_t>> holes_by_size_;  // Size, then start.
};

}  // namespace shoal::accelerator
