#include "shoal/backend/accelerator/free_list.h"

namespace shoal::accelerator {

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

}  // namespace shoal::accelerator
