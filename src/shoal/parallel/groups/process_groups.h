#pragma once

#include <map>
#include <memory>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/layout/mesh.h"
#include "shoal/io/config/settings.h"

namespace shoal::parallel {

// The mesh that the settings ask for, on a world of `ranks`.
layout::DeviceMesh mesh_for(const config::TrainSettings& settings, int ranks);

// This rank's communicators along the axes of a mesh. Copies of this object share them.
class ProcessGroups {
 public:
  ProcessGroups(const layout::DeviceMesh& mesh, std::shared_ptr<comm::Communicator> world);
  ProcessGroups(const config::TrainSettings& settings, const std::shared_ptr<comm::Communicator>& world)
      : ProcessGroups(mesh_for(settings, world->size()), world) {}

  const layout::DeviceMesh& mesh() const { return mesh_; }
  comm::Communicator& world() const { return *world_; }

  // This rank's position along `axes`, which is also its rank in along(axes).
  int index(layout::AxisSet axes) const { return mesh_.index(world_->rank(), axes); }

  // The group of ranks that differ from this one only along `axes`. A communicator costs memory, so each is
  // split from the world on first use, and that call is collective. Sets of axes that select the same ranks
  // get the same communicator, which only one thread may use at a time.
  std::shared_ptr<comm::Communicator> along(layout::AxisSet axes) const;

 private:
  using Cache = std::map<layout::AxisSet, std::shared_ptr<comm::Communicator>>;

  layout::DeviceMesh mesh_;
  std::shared_ptr<comm::Communicator> world_;
  std::shared_ptr<Cache> cache_ = std::make_shared<Cache>();
};

}  // namespace shoal::parallel
