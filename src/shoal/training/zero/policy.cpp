#include "shoal/training/zero/policy.h"

#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/common/formulas.h"
#include "shoal/core/error.h"
#include "shoal/core/layout/range.h"

namespace shoal::zero {
namespace {

using layout::Axis;

// A single shard is as large as the unsharded buffer, so freeing that buffer saves memory only under offload.
Policy keeping_single_shards(Policy policy) {
  if (policy.shards() > 1) return policy;
  policy.keep_gradients |= !policy.is_offloaded(policy.offload.optimizer.tier);
  policy.keep_weights |= !policy.is_offloaded(policy.offload.weights.tier);
  return policy;
}

}  // namespace

bool BufferKey::operator<(const BufferKey& other) const {
  return std::tie(other.trainable, other.dtype, persistent, split, sharded) <
         std::tie(trainable, dtype, other.persistent, other.split, other.sharded);
}

Policy Policy::from(const config::TrainSettings& settings, const layout::DeviceMesh& mesh) {
  return from(settings, mesh, !accelerator::device().is_cpu());
}

Policy Policy::from(const config::TrainSettings& settings, const layout::DeviceMesh& mesh, bool on_gpu) {
  const int stage = settings.zero_stage;
  Policy policy{.mesh = mesh,
                .shard_axes = stage == 0 ? layout::AxisSet() : Axis::Shard | Axis::Expert | Axis::Sequence,
                .keep_gradients = stage < 2,
                .keep_weights = stage < 3,
                .dtype = settings.dtype,
                .offload = settings.offload,
                .on_gpu = on_gpu};
  if (stage < 3) policy.offload.weights = {};
  return keeping_single_shards(policy);
}

BufferKey Policy::key_of(const layout::TensorSpec& spec) const {
  const layout::AxisSet split = spec.split.mesh_axes;
  // Otherwise the side stream would reduce over the tensor-parallel group while backward is using it.
  ensure(split.contains(Axis::Tensor), "the mesh axes that split ", spec.name, " lack the tensor axis");
  return {.trainable = spec.trainable,
          .dtype = spec.keeps_fp32 ? DType::Fp32 : dtype,
          .persistent = spec.persistent,
          .split = split,
          .sharded = shard_axes - split,
          .replicated = layout::kAllAxes - shard_axes - split};
}

Policy Policy::for_buffer(const BufferKey& key) const {
  Policy own = *this;
  own.shard_axes = key.sharded;
  own.dtype = key.dtype;
  if (key.persistent) {
    own.keep_weights = true;
    own.offload.weights = {};
  }
  return keeping_single_shards(own);
}

std::vector<Tier> Policy::state_tiers(std::span<const int64_t> trainable_elements) const {
  const int64_t total = std::accumulate(trainable_elements.begin(), trainable_elements.end(), int64_t{0});
  const double staying = (1 - offload.ratio) * static_cast<double>(total);
  std::vector<Tier> tiers;
  double before = 0;
  for (const int64_t elements : trainable_elements) {
    const auto size = static_cast<double>(elements);
    tiers.push_back(before + size / 2 < staying ? Tier::Device : offload.optimizer.tier);
    before += size;
  }
  return tiers;
}

bool Policy::has_masters(Tier state) const {
  // Even fp32 needs master weights if a background update could race with forward, or if an offloaded
  // optimizer would otherwise download the GPU's weights every step.
  return dtype != DType::Fp32 || speculates(state) || offload.zenflow ||
         (on_gpu && state != Tier::Device && offload.weights.tier == Tier::Device);
}

int64_t Policy::swap_buffer_bytes() const {
  // An update stages a gradient, a master weight and its states. A speculative one has separate outputs.
  constexpr int kValues = 1 + kernels::kMaxStates;
  const int for_update = 1 + (offload.speculate ? 2 : 1) * kValues;
  const bool state_on_disk = offload.optimizer.tier == Tier::Disk;
  // One more buffer is for the weight, or for the gather or reduction that overlaps a speculative update.
  const bool one_more = offload.weights.tier == Tier::Disk || (state_on_disk && offload.speculate);
  const int per_part = (state_on_disk ? for_update : 0) + (one_more ? 1 : 0);
  return offload.disk.parts_in_flight * per_part * layout::kChunkElements * bytes_of(DType::Fp32);
}

}  // namespace shoal::zero
