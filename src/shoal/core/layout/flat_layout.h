#pragma once

#include <span>
#include <vector>

#include "shoal/core/layout/range.h"

namespace shoal::layout {

// Tensors laid end to end in one buffer, which is cut into equal slices.
class FlatLayout {
 public:
  // Tensors and slices start on a cache line, even in 16 bits.
  static constexpr int64_t kAlignment = 32;

  FlatLayout(std::span<const int64_t> sizes, int slices);

  int64_t size() const { return slice_size_ * slices_; }
  int64_t slice_size() const { return slice_size_; }

  // Where the tensor starts in the buffer.
  int64_t offset(size_t tensor) const { return places_[tensor].begin; }

  // The elements of the tensor that lie in the slice; possibly none.
  Range piece(size_t tensor, int slice) const;

 private:
  std::vector<Range> places_;
  int slices_;
  int64_t slice_size_;
};

}  // namespace shoal::layout
