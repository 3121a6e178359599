#pragma once

#include <cstdint>
#include <vector>

#include "shoal/core/layout/range.h"

namespace shoal::layout {

// How a layer computes under tensor parallelism. Every tensor of the layer carries the same style.
enum class Style {
  Whole,           // Every rank holds and computes all of it.
  Column,          // The outputs are cut, and the result stays cut, for a Row layer to take.
  GatheredColumn,  // The outputs are cut, and every rank then gets the whole result.
  Row,             // The inputs are cut and arrive cut. The ranks' results are summed.
  SlicingRow,      // The same, but the input arrives whole.
  Vocabulary,      // The rows of an embedding or output head are cut.
};

// One rank's ranges along an axis: ascending, and end to end in its own tensor. Only the outputs of a fused
// matrix need more than one.
using Share = std::vector<Range>;

// How a tensor is cut among the tensor-parallel ranks. Shares may overlap, as when a key head is copied.
struct Split {
  Style style = Style::Whole;
  int axis = 0;
  int64_t extent = 0;         // Of that axis in the whole tensor.
  std::vector<Share> shares;  // One for each rank. None if every rank holds it all, as a Row layer's bias.
  int rank = 0;               // Whose share the spec's shape describes.

  bool cuts() const { return !shares.empty(); }
  const Share& own() const { return shares[rank]; }
};

}  // namespace shoal::layout
