#pragma once

#include <cstdint>
#include <vector>

#include "shoal/core/layout/mesh.h"
#include "shoal/core/layout/range.h"

namespace shoal::layout {

// How a layer computes under tensor parallelism. Every tensor of the layer carries the same style.
enum class Style {
  Whole,           // The layer is replicated: every rank holds and computes all of it.
  Column,          // The output features are split, and the result stays split for a Row layer.
  GatheredColumn,  // The output features are split, and the result is then all-gathered.
  Row,             // The input features are split and arrive split. The results are all-reduced.
  SlicingRow,      // As Row, but the input arrives unsplit, and each rank takes its slice.
  Vocabulary,      // The rows of an embedding or output head are split.
};

// A rank's share of a split tensor: the ascending ranges of indices that it holds along the split dimension.
// Its local tensor is their concatenation. Only a fused matrix, such as QKV, needs more than one range.
using Share = std::vector<Range>;

// How a tensor is divided among model-parallel ranks, each of which computes with its own share. ZeRO then
// shards that share further. Shares may overlap, as when there are fewer KV heads than ranks.
struct Split {
  Style style = Style::Whole;
  int axis = 0;               // The dimension of the tensor that is split.
  int64_t extent = 0;         // The size of that dimension in the unsplit tensor.
  std::vector<Share> shares;  // One for each rank, or none if the tensor is replicated.
  int rank = 0;               // The rank whose share TensorSpec::shape describes.
  // The mesh axes along which those ranks are numbered. They always include Tensor.
  AxisSet mesh_axes = Axis::Tensor;

  bool cuts() const { return !shares.empty(); }
  const Share& own() const { return shares[rank]; }
};

}  // namespace shoal::layout
