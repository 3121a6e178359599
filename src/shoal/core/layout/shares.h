#pragma once

#include <vector>

#include "shoal/core/layout/tensor_spec.h"

// Relates the flat elements of a rank's share to those of the whole tensor. Both come in the same order.
// Ranks are tensor-parallel ones, and any rank's spec of the tensor will do.
namespace shoal::layout {

// Where a flat range of the spec's own share lies in the flat whole tensor: ascending, and no two touching.
std::vector<Range> whole_runs(const TensorSpec& spec, Range part);

// The flat range of a rank's share that lies within a flat range of the whole tensor.
Range share_within(const TensorSpec& spec, int rank, Range whole);

// Equal runs at regular distances, which one strided copy can move.
struct Stripes {
  struct Side {
    int64_t begin;
    int64_t stride;
  };
  int64_t count;
  int64_t length;
  Side share, whole;
};

// The elements that whole_runs would give for this rank, in a number of parts that does not grow with the
// range.
std::vector<Stripes> stripes_of(const TensorSpec& spec, int rank, Range part);

// What no earlier rank holds of a flat range of a rank's share. Over all ranks, that is every element once.
std::vector<Range> first_held(const TensorSpec& spec, int rank, Range part);

// The ranges along the axis that several ranks hold. A rank has all of one, or none of it.
std::vector<Range> copied_ranges(const Split& split);

// How many indices of the share are below this one of the whole axis.
int64_t count_below(const Share& share, int64_t index);

}  // namespace shoal::layout
