#pragma once

#include "shoal/core/layout/range.h"
#include "shoal/io/hub/stored_tensor.h"

// Reads tensors whose elements lie in a file in another order than their own.
namespace shoal::hub {

// A range of indices along each axis.
using Box = std::vector<layout::Range>;

// Covers a range of the flattened tensor with a few boxes, each of which is consecutive in it. `visit` also
// gets the number of the range's elements that precede the box.
void for_each_box(std::span<const int64_t> shape, layout::Range range,
                  const std::function<void(const Box&, int64_t before)>& visit);

// Element i of the view is element offset + the sum of i[axis] * strides[axis] of its storage.
struct StridedView {
  int64_t offset = 0;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // None is negative.
};

std::vector<int64_t> contiguous_strides(std::span<const int64_t> shape);

// Copies a view that is not empty to `into`, in row-major order. It reads across short gaps and skips long
// ones, so its time is proportional to the view's size.
void gather(const TensorSource& storage, StridedView view, std::byte* into);

// A row of a transposed matrix has a piece in every stored row, so reading rows one by one takes many system
// calls. The result reads further ahead the longer its reader stays sequential. It never reads much more than
// twice the rows that are asked for, and all such sources together keep at most 32 MiB.
TensorSource with_read_ahead(TensorSource source);

}  // namespace shoal::hub
