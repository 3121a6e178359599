#include "shoal/parallel/groups/process_groups.h"

#include "shoal/core/error.h"

namespace shoal::parallel {

using layout::Axis;

layout::DeviceMesh mesh_for(const config::TrainSettings& settings, int ranks) {
  return {{Axis::Shard, ranks / settings.tensor_parallel}, {Axis::Tensor, settings.tensor_parallel}};
}

ProcessGroups::ProcessGroups(const layout::DeviceMesh& mesh, std::shared_ptr<comm::Communicator> world)
    : mesh_(mesh), world_(std::move(world)) {
  ensure(mesh.size() == world_->size(), "the mesh has ", mesh.size(), " ranks, but the world has ",
         world_->size());
}

std::shared_ptr<comm::Communicator> ProcessGroups::along(layout::AxisSet axes) const {
  if (mesh_.size(axes) == 1) return comm::single_rank();
  if (mesh_.size(axes) == mesh_.size()) return world_;
  for (const Axis axis : layout::kAxes) {
    if (mesh_.size(axis) == 1) axes = axes - axis;
  }
  std::shared_ptr<comm::Communicator>& group = (*cache_)[axes];
  if (!group) group = world_->split(index(layout::kAllAxes - axes), "groups along the mesh's axes");
  return group;
}

}  // namespace shoal::parallel
