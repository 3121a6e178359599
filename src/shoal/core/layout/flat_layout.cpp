#include "shoal/core/layout/flat_layout.h"

#include "shoal/core/parallel.h"

namespace shoal::layout {

FlatLayout::FlatLayout(std::span<const int64_t> sizes, int slices) : slices_(slices) {
  int64_t end = 0;
  for (const int64_t size : sizes) {
    places_.push_back({end, end + size});
    end = round_up(end + size, kAlignment);
  }
  slice_size_ = round_up(ceil_div(end, slices), kAlignment);
}

Range FlatLayout::piece(size_t tensor, int slice) const {
  const Range shared = places_[tensor].overlap({slice * slice_size_, (slice + 1) * slice_size_});
  return {shared.begin - offset(tensor), shared.end - offset(tensor)};
}

}  // namespace shoal::layout
