#pragma once

#include <vector>

#include "shoal/core/layout/tensor_spec.h"

// Maps flat indices between a rank's share of a split tensor and the whole, unsplit tensor. The mapping keeps
// their order. A `rank` here is an index into Split::shares, and `spec` may be that of any rank.
namespace shoal::layout {

// The ranges of the whole tensor that make up `part` of the spec's own share. They ascend and never touch.
std::vector<Range> whole_runs(const TensorSpec& spec, Range part);

// The flat range of a rank's share that lies within a flat range of the whole tensor.
Range share_within(const TensorSpec& spec, int rank, Range whole);

// `count` runs of `length` elements at regular strides, which one strided copy can move.
struct Stripes {
  struct Side {
    int64_t begin;
    int64_t stride;
  };
  int64_t count;
  int64_t length;
  Side share, whole;
};

// Maps `part` of a rank's share as whole_runs does, but with a number of results that does not grow with the
// number of matrix rows in `part`.
std::vector<Stripes> stripes_of(const TensorSpec& spec, int rank, Range part);

// The ranges within `part` of a rank's share that no lower rank also holds. Over all ranks they cover each
// element exactly once, as a norm needs.
std::vector<Range> first_held(const TensorSpec& spec, int rank, Range part);

// The ranges along the split dimension that several ranks hold. A rank holds all of a range or none of it.
std::vector<Range> copied_ranges(const Split& split);

// How many of the share's indices are below `index`. This converts a global index into a local one.
int64_t count_below(const Share& share, int64_t index);

}  // namespace shoal::layout
