#pragma once

#include <functional>
#include <list>
#include <ranges>
#include <span>

#include "shoal/nn/unit_spec.h"
#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/param_shard.h"

namespace shoal::zero {

// Owns this rank's memory for a model's weights, gradients and optimizer state. It knows the parameters but
// nothing of what the model computes. The parameters must outlive it.
class ShardedModel {
 public:
  // A unit is a set of parameters that are unsharded together, like an FSDP unit. It has a FlatBuffer for
  // each distinct BufferKey, trainable ones first. It is a list because shards and pending jobs point into
  // it.
  using Unit = std::list<FlatBuffer>;

  // Returns a flat range of this rank's share of a parameter, in any dtype and on any device.
  using WeightSource = std::function<at::Tensor(const layout::TensorSpec&, layout::Range)>;

  // Collective.
  ShardedModel(std::span<const nn::UnitSpec> units, const Policy& policy, const optim::Optimizer& optimizer,
               const parallel::ProcessGroups& groups);

  const Policy& policy() const { return policy_; }
  const parallel::ProcessGroups& groups() const { return groups_; }
  comm::Communicator& world() const { return groups_.world(); }
  std::span<Unit> units() { return units_; }
  auto buffers() { return std::views::join(units_); }

  // One for each parameter, in the same order on every rank.
  std::span<ParamShard> param_shards() { return param_shards_; }
  std::span<const ParamShard> param_shards() const { return param_shards_; }
  int64_t index_of(const ParamShard& shard) const { return &shard - param_shards_.data(); }
  size_t unit_of(const ParamShard& shard) const { return unit_of_[index_of(shard)]; }

  // Loads the weights. It asks `source` only for this rank's shards, a chunk at a time.
  void load(const WeightSource& source);

  std::optional<swap::Traffic> take_disk_traffic() { return allocator_.take_disk_traffic(); }

 private:
  Policy policy_;
  parallel::ProcessGroups groups_;
  OffloadAllocator allocator_;
  std::vector<Unit> units_;
  std::vector<ParamShard> param_shards_;
  std::vector<size_t> unit_of_;  // One for each ParamShard.
};

inline bool trains(const ShardedModel::Unit& unit) { return !unit.empty() && unit.front().trainable(); }

// `policy` is that of the parameter's buffer, and `tier` that of its unit's optimizer state.
ParamShard::StateSpec state_spec_of(const layout::TensorSpec& spec, const Policy& policy, Tier tier,
                                    const optim::Optimizer& optimizer);

}  // namespace shoal::zero
