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

  // `ranks` includes the tensor-parallel ones.
  static Policy for_stage(int stage, int ranks, DType dtype, int tensor_ranks = 1) {
    const int shards = stage == 0 ? 1 : ranks / tensor_ranks;
    // A lone shard's slice is the whole, so dropping the whole would only add a copy.
    return {{ranks / tensor_ranks / shards, shards, tensor_ranks},
            stage < 2 || shards == 1,
            stage < 3 || shards == 1,
            dtype};
  }
};

// This rank's communicators: everyone, and its neighbours along each axis of the mesh.
struct Groups {
  std::shared_ptr<comm::Communicator> world, shards, replicas, tensor;

  // Collective.
  static Groups of(const layout::Mesh& mesh, const std::shared_ptr<comm::Communicator>& world) {
    const auto group = [&](int size, int color, std::string_view what) {
      if (size == 1) return comm::single_rank();
      return size == world->size() ? world : world->split(color, what);
    };
    const int tensor_rank = mesh.tensor_rank_of(world->rank());
    // The data-parallel ranks are all shards or all replicas.
    return {world, group(mesh.shards, tensor_rank, "shards"), group(mesh.replicas, tensor_rank, "replicas"),
            group(mesh.tensor_ranks, mesh.data_rank_of(world->rank()), "tensor-parallel groups")};
  }
};

}  // namespace shoal::zero
