#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/dtype.h"
#include "shoal/core/layout/mesh.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/settings.h"

namespace shoal::zero {

using config::Tier;

// All that a ZeRO stage, a precision and offload come to. Nothing else looks at the stage's number.
struct Policy {
  layout::Mesh mesh;
  bool keep_gradients = true;  // Whole gradients stay between micro-batches, and are reduced after the last.
  bool keep_weights = true;    // Whole weights stay between uses.
  DType dtype = DType::Fp32;   // Of the weights in use. Masters, gradients and optimizer state are fp32.
  config::OffloadSettings offload;
  bool on_gpu = false;

  // `ranks` includes the tensor-parallel ones. The first is for this rank's device.
  static Policy from(const config::TrainSettings& settings, int ranks);
  static Policy from(const config::TrainSettings& settings, int ranks, bool on_gpu);

  // With the exceptions that one tensor asks for.
  Policy for_tensor(const layout::TensorSpec& spec) const;

  // Whether the tier is other memory than the device computes in.
  bool is_offloaded(Tier tier) const { return tier == Tier::Disk || (tier == Tier::Host && on_gpu); }

  // The tier of each unit's masters and optimizer state. Those that stay on the device are the first units,
  // which backward reaches last.
  std::vector<Tier> state_tiers(std::span<const int64_t> trainable_elements) const;

  // The rest are for a unit whose state is in that tier.
  bool offloads_gradients(Tier state) const { return is_offloaded(state) && (on_gpu || !keep_gradients); }
  bool speculates(Tier state) const { return offload.speculate && state != Tier::Device; }
  // Otherwise the weight is its own master.
  bool has_masters(Tier state) const;

  // Of the fixed pool through which all disk traffic goes; 0 without a disk.
  int64_t swap_buffer_bytes() const;
};

// This rank's communicators: everyone, and its neighbours along each axis of the mesh.
struct Groups {
  std::shared_ptr<comm::Communicator> world, shards, replicas, tensor;

  // Collective.
  static Groups of(const layout::Mesh& mesh, const std::shared_ptr<comm::Communicator>& world);
};

}  // namespace shoal::zero
