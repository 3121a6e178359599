#include "shoal/core/layout/mesh.h"

namespace shoal::layout {

DeviceMesh::DeviceMesh(std::initializer_list<std::pair<Axis, int>> sizes) {
  for (const auto& [axis, size] : sizes) sizes_[static_cast<int>(axis)] = size;
}

int DeviceMesh::size(AxisSet axes) const {
  int ranks = 1;
  for (const Axis axis : kAxes) ranks *= axes.contains(axis) ? extent(axis) : 1;
  return ranks;
}

int DeviceMesh::index(int rank, AxisSet axes) const {
  int position = 0, stride = size();
  for (const Axis axis : kAxes) {
    stride /= extent(axis);
    if (axes.contains(axis)) position = position * extent(axis) + rank / stride % extent(axis);
  }
  return position;
}

}  // namespace shoal::layout
