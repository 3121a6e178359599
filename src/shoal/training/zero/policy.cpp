#include "shoal/training/zero/policy.h"

#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/common/formulas.h"
#include "shoal/core/layout/range.h"

namespace shoal::zero {

Policy Policy::from(const config::TrainSettings& settings, int ranks) {
  return from(settings, ranks, !accelerator::device().is_cpu());
}

Policy Policy::from(const config::TrainSettings& settings, int ranks, bool on_gpu) {
  const int stage = settings.zero_stage, data_ranks = ranks / settings.tensor_parallel;
  const int shards = stage == 0 ? 1 : data_ranks;
  Policy policy{.mesh = {data_ranks / shards, shards, settings.tensor_parallel},
                .dtype = settings.dtype,
                .offload = settings.offload,
                .on_gpu = on_gpu};
  if (stage < 3) policy.offload.weights = {};
  // A lone shard's slice is the whole, so unless it rests elsewhere, dropping the whole would only add a
  // copy.
  policy.keep_gradients = stage < 2 || (shards == 1 && !policy.is_offloaded(policy.offload.optimizer.tier));
  policy.keep_weights = stage < 3 || (shards == 1 && !policy.is_offloaded(policy.offload.weights.tier));
  return policy;
}

Policy Policy::for_tensor(const layout::TensorSpec& spec) const {
  Policy own = *this;
  if (spec.keeps_fp32) own.dtype = DType::Fp32;
  if (spec.persistent) {
    own.keep_weights = true;
    own.offload.weights = {};
  }
  return own;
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
  // A worker must not touch weights that a pass may be reading, and a GPU's should not go down every step.
  return dtype != DType::Fp32 || speculates(state) || offload.zenflow ||
         (on_gpu && state != Tier::Device && offload.weights.tier == Tier::Device);
}

int64_t Policy::swap_buffer_bytes() const {
  // An update takes a gradient, a master and its state, and a speculative one the last two twice.
  constexpr int kValues = 1 + kernels::kMaxStates;
  const int for_update = 1 + (offload.speculate ? 2 : 1) * kValues;
  const bool state_on_disk = offload.optimizer.tier == Tier::Disk;
  // One more is for the weight, or for the gather or reduction that a speculative update runs beside.
  const bool one_more = offload.weights.tier == Tier::Disk || (state_on_disk && offload.speculate);
  const int per_part = (state_on_disk ? for_update : 0) + (one_more ? 1 : 0);
  return offload.disk.parts_in_flight * per_part * layout::kChunkElements * bytes_of(DType::Fp32);
}

Groups Groups::of(const layout::Mesh& mesh, const std::shared_ptr<comm::Communicator>& world) {
  const auto group = [&](int size, int color, std::string_view what) {
    if (size == 1) return comm::single_rank();
    return size == world->size() ? world : world->split(color, what);
  };
  const int tensor_rank = mesh.tensor_rank_of(world->rank());
  // The data-parallel ranks are all shards or all replicas.
  return {world, group(mesh.shards, tensor_rank, "shards"), group(mesh.replicas, tensor_rank, "replicas"),
          group(mesh.tensor_ranks, mesh.data_rank_of(world->rank()), "tensor-parallel groups")};
}

}  // namespace shoal::zero
