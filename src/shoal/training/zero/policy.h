#pragma once

#include <span>
#include <vector>

#include "shoal/core/dtype.h"
#include "shoal/core/layout/mesh.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/settings.h"

namespace shoal::zero {

using config::Tier;

// How a parameter is stored and distributed. The parameters of a unit that have equal keys share a
// FlatBuffer.
struct BufferKey {
  bool trainable;
  DType dtype;      // The format of the weights that forward and backward use.
  bool persistent;  // The weights stay unsharded even at stage 3.

  // Each axis of the mesh is in exactly one of these three sets.
  layout::AxisSet split;       // The ranks compute with different shares of the parameter; see layout::Split.
  layout::AxisSet sharded;     // Each rank stores and updates one shard of that share.
  layout::AxisSet replicated;  // The ranks store the same shard, and all-reduce its gradient.

  // The order of a unit's buffers, and so of its parameters in checkpoints and in the gradient norm's sum:
  // trainable before frozen, and 16 bits before fp32.
  bool operator<(const BufferKey& other) const;
};

// What a ZeRO stage, a precision and the offload settings mean for storage. No other code looks at the
// stage's number. A policy holds no tensors or communicators, so the memory plan uses it too.
struct Policy {
  layout::DeviceMesh mesh;
  layout::AxisSet shard_axes;  // Model states are sharded along these. There are none at stage 0.
  bool keep_gradients = true;  // Unsharded gradients accumulate, and are reduced after the last micro-batch.
  bool keep_weights = true;    // Weights stay unsharded between uses.
  DType dtype = DType::Fp32;   // The compute dtype. Master weights, gradients and optimizer state are fp32.
  config::OffloadSettings offload;
  bool on_gpu = false;

  // The first form is for the device that this process uses.
  static Policy from(const config::TrainSettings& settings, const layout::DeviceMesh& mesh);
  static Policy from(const config::TrainSettings& settings, const layout::DeviceMesh& mesh, bool on_gpu);

  // The model's policy gives each parameter a key, and each key a policy with that buffer's exceptions.
  BufferKey key_of(const layout::TensorSpec& spec) const;
  Policy for_buffer(const BufferKey& key) const;

  int shards() const { return mesh.size(shard_axes); }

  // Whether the tier is outside the memory that the device computes in. On a CPU, the host tier is not.
  bool is_offloaded(Tier tier) const { return tier == Tier::Disk || (tier == Tier::Host && on_gpu); }

  // The tier of each unit's master weights and optimizer state. Under partial offload the first units stay on
  // the device, because backward reaches them last and leaves their transfers nothing to overlap with.
  std::vector<Tier> state_tiers(std::span<const int64_t> trainable_elements) const;

  // These three describe a unit whose optimizer state is in the tier `state`. Without separate master
  // weights, the optimizer updates the fp32 weights directly.
  bool offloads_gradients(Tier state) const { return is_offloaded(state) && (on_gpu || !keep_gradients); }
  bool speculates(Tier state) const { return offload.speculate && state != Tier::Device; }
  bool has_masters(Tier state) const;

  // The size of the fixed buffer pool through which all disk traffic goes, or 0 if nothing is on disk.
  int64_t swap_buffer_bytes() const;
};

}  // namespace shoal::zero
