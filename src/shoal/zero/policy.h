#pragma once

#include <memory>

#include "shoal/base/dtype.h"
#include "shoal/comm/communicator.h"
#include "shoal/layout/mesh.h"

namespace shoal::zero {

// All that a ZeRO stage and a precision come to. Nothing else looks at the stage's number.
struct Policy {
  layout::Mesh mesh;
  bool keep_gradients = true;  // Whole gradients stay between micro-batches, and are reduced after the last.
  bool keep_weights = true;    // Whole weights stay between uses.
  DType dtype = DType::Fp32;   // Of the weights in use. Masters, gradients and optimizer state are fp32.

  static Policy for_stage(int stage, int ranks, DType dtype) {
    const int shards = stage == 0 ? 1 : ranks;
    // A lone shard's slice is the whole, so dropping the whole would only add a copy.
    return {{ranks / shards, shards}, stage < 2 || shards == 1, stage < 3 || shards == 1, dtype};
  }
};

// This rank's communicators: everyone, and its neighbours along each axis of the mesh.
struct Groups {
  std::shared_ptr<comm::Communicator> world, shards, replicas;

  static Groups of(const layout::Mesh& mesh, const std::shared_ptr<comm::Communicator>& world) {
    return {world, mesh.shards > 1 ? world : comm::single_rank(),
            mesh.replicas > 1 ? world : comm::single_rank()};
  }
};

}  // namespace shoal::zero
